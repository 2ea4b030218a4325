import json
import os
from pathlib import Path

import pytest

from cluster import BINARY, train

STEPS = 60
EVERYTHING = f"--steps {STEPS} --micro-batches 5 --micro-batch-size 2"


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An undisturbed run of `everything` on one worker."""
    return train(tmp_path_factory.mktemp("reference"), "everything", EVERYTHING)


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    """For a test that starts a run from its own process: an empty folder, and the command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(BINARY).parent), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def notes(cluster, name):
    lines = (cluster.folder / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]

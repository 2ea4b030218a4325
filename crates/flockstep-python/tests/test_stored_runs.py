"""Runs that an earlier release stored resume under their own identity, order and names."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from cluster import HERE, train

STORED = HERE / "edition-1"
FLAGS = {
    "plain": "",
    "narrow": "--set dtype=bfloat16 --set compiled=true",
    "local": "--mode local --window 2",
}


@pytest.mark.parametrize("name", FLAGS)
def test_it_ends_where_that_release_did(tmp_path, name):
    shutil.copytree(STORED / name, tmp_path / "run")
    flags = f"--micro-batches 4 --micro-batch-size 6 --steps 6 {FLAGS[name]}"
    run = train(tmp_path, f"{STORED / 'stored.py'}:workload", flags)
    assert run.events("checkpoint_restored", skipped=[])

    old, new = json.loads((run.dir / "run.json").read_text())["revisions"]
    assert new == old | {"code": new["code"]}
    theirs = load_file(STORED / f"{name}-at-step-6.safetensors")
    theirs = {key.removeprefix("_orig_mod."): tensor for key, tensor in theirs.items()}
    # Another processor rounds otherwise.
    tolerance = 0.03 if name == "narrow" else 1e-4
    ours = load_file(run.dir / "model.safetensors")
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)

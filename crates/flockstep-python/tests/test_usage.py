"""What the command says when it cannot start."""

import json
import os
import signal
import subprocess
import venv

import pytest

from cluster import BINARY, HERE, PYTHON, Cluster, train, until


@pytest.mark.parametrize(
    ("target", "flags", "message"),
    [
        ("plain", "--python-exe /no/python", "cannot start /no/python (from --python-exe)"),
        ("missing.py:workload", "", "there is no file"),
        (f"{HERE}/workloads.py:plian", "", "has no function plian (it has note, warm_up"),
        (
            "plain",
            "--set rl=0.1",
            "--set rl: the workload has no such setting (it has lr, samples)",
        ),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, target, flags, message):
    cluster = train(tmp_path, target, flags, status=2)
    assert message in cluster.output
    assert "Traceback" not in cluster.output
    assert not cluster.dir.exists()


def test_an_interpreter_without_torch_is_told_how_to_get_it(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    cluster = train(tmp_path, "plain", "--python-exe bare/bin/python", status=2)
    assert f"`{tmp_path}/bare/bin/python -m pip install torch`" in cluster.output


def test_a_signal_during_the_first_build_stops_the_launch(tmp_path):
    (tmp_path / "stuck.py").write_text("import time\nopen('building', 'w')\ntime.sleep(3600)\n")
    with Cluster(tmp_path, "stuck.py:workload") as cluster:
        until("the build", (tmp_path / "building").exists)
        cluster.process.send_signal(signal.SIGINT)
        assert not cluster.finish(75).dir.exists()


def test_a_local_cluster_does_not_listen_on_every_address_without_a_secret(tmp_path):
    assert "--insecure" in train(tmp_path, "plain", "--listen 0.0.0.0:0", status=2).output


def test_devices_needs_no_workload_and_says_what_cuda_lacks():
    command = [BINARY, "devices", "--json", "--python-exe", PYTHON]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    found = json.loads(subprocess.run(command, capture_output=True, check=True, env=hidden).stdout)
    assert [(device["device"], device["auto"]) for device in found["devices"]] == [("cpu", True)]
    assert found["notes"][0].startswith("cuda: torch ")

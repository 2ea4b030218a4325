"""Patches, `--init` and the checkpoint tools, on real clusters."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file

import tunable
from cluster import HERE, Cluster, train

WORKLOAD, STEPS = f"{HERE / 'tunable.py'}:workload", 12
FLAGS = f"--steps {STEPS} --micro-batches 2 --micro-batch-size {tunable.SIZE} --init first.weights"
# Each holds after its step.
PATCHES = {2: ("lr", 0.05), 4: ("target", 2), 7: ("decay", 0.5)}


def first_model():
    torch.manual_seed(7)
    return tunable.net()


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """The folder of a run that was patched while it waited for workers, and then stopped."""
    folder = tmp_path_factory.mktemp("patched")
    weights = {name: tensor.clone() for name, tensor in first_model().state_dict().items()}
    save_file(weights, folder / "first.weights")
    with Cluster(folder, WORKLOAD, f"{FLAGS} --min-workers 2") as cluster:
        cluster.wait_for("worker_ready")
        assert "-1 is less than 0" in cluster.tool("patch", "target=-1", status=2)
        for step, (key, value) in PATCHES.items():
            answer = cluster.tool("patch", f"{key}={value} --after {step}")
            assert ("warm" if key == "decay" else "hot") in answer
        cluster.process.terminate()
        cluster.finish(75)
    return folder


@pytest.fixture(scope="module")
def undisturbed(patched, tmp_path_factory):
    folder = shutil.copytree(patched, tmp_path_factory.mktemp("undisturbed"), dirs_exist_ok=True)
    return train(folder, WORKLOAD, f"{FLAGS} --checkpoint-every {STEPS // 2}")


def test_a_patched_run_from_a_file_matches_a_plain_loop(undisturbed):
    model, now = first_model(), {"lr": 0.01, "target": 1.0, "decay": 0.0}
    optimizer = tunable.optimizer(model, now["lr"], now["decay"])
    for done in range(STEPS):
        now.update([PATCHES[done]] if done in PATCHES else [])
        [group] = optimizer.param_groups
        group.update(lr=now["lr"] * tunable.schedule(done), weight_decay=now["decay"])
        inputs = torch.cat([tunable.batch(2 * done), tunable.batch(2 * done + 1)])
        optimizer.zero_grad()
        tunable.error(model, inputs, now["target"]).backward()
        optimizer.step()
    load_model(trained := tunable.net(), undisturbed.dir / "model.safetensors")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-5, rtol=1e-4)


def test_a_kill_does_not_change_a_patched_run(patched, undisturbed, tmp_path):
    shutil.copytree(patched, tmp_path, dirs_exist_ok=True)
    (tmp_path / "gate").write_text("5")
    flags = f"{FLAGS} --workers 2 --min-workers 2 --checkpoint-every 1"
    with Cluster(tmp_path, WORKLOAD, flags) as cluster:
        cluster.wait_for("step_committed", step=5)
        os.kill(cluster.wait_for("worker_joined")["pid"], signal.SIGKILL)
        cluster.wait_for("worker_left")
        (tmp_path / "gate").unlink()
        cluster.finish()
    assert cluster.summary == undisturbed.summary
    assert not cluster.events("replica_diverged")


def test_a_slow_copy_holds_exactly_its_step(patched, undisturbed, tmp_path):
    slow = with_a_slow_copy(patched, tmp_path, STEPS // 2)
    for run in (slow, undisturbed):
        run.tool("checkpoint export", f"--step {STEPS // 2} --output half.safetensors")
    found, expected = (load_file(run.folder / "half.safetensors") for run in (slow, undisturbed))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_slow_copy_outlasts_a_warm_patch_at_its_step(patched, undisturbed, tmp_path):
    assert with_a_slow_copy(patched, tmp_path, 7).summary == undisturbed.summary


def with_a_slow_copy(patched, folder, step):
    shutil.copytree(patched, folder, dirs_exist_ok=True)
    (folder / "hold").touch()
    run = train(folder, WORKLOAD, f"{FLAGS} --checkpoint-every {step}")
    assert not (folder / "hold").exists()
    assert run.events("checkpoint_saved", step=step)
    assert not run.events("checkpoint_failed")
    return run


def test_an_export_has_the_frozen_and_the_tied_tensors(undisturbed):
    undisturbed.tool("checkpoint export", "--output exported.safetensors")
    exported = load_file(undisturbed.folder / "exported.safetensors")
    load_model(tunable.net(), undisturbed.folder / "exported.safetensors")
    final = load_file(undisturbed.dir / "model.safetensors")
    torch.testing.assert_close(exported, final, atol=0, rtol=0)


def test_a_second_checkpoint_adds_only_what_trains(undisturbed):
    parameters = list(tunable.net().parameters())
    frozen = sum(p.nbytes for p in parameters if not p.requires_grad)
    # The weights and AdamW's two moments.
    trained = 3 * sum(p.nbytes for p in parameters if p.requires_grad)
    files = (path for path in (undisturbed.dir / "checkpoints").rglob("*") if path.is_file())
    assert len(undisturbed.events("checkpoint_saved")) == 2
    beyond_the_first = sum(path.stat().st_size for path in files) - frozen - trained
    assert trained <= beyond_the_first <= 1.05 * trained

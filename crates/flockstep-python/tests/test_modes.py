"""The modes that train in windows."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import windowed
from cluster import HERE, Cluster, train, until

REGRESSION = f"{HERE / 'windowed.py'}:regression"
WINDOW, ROUNDS = 5, 8


def test_diloco_matches_the_papers_algorithm_in_plain_pytorch(tmp_path):
    """Algorithm 1 of Douillard et al., 2023. The receipts say only who had which data."""
    length = f"--steps {WINDOW * ROUNDS} --micro-batches 2 --window {WINDOW}"
    run = train(tmp_path, REGRESSION, f"--mode diloco --workers 2 --min-workers 2 {length}")
    rounds = [{r["worker"]: r["window"] for r in e["receipts"]} for e in run.events("merged")]
    assert [sorted(each.values()) for each in rounds] == [[2 * r, 2 * r + 1] for r in range(ROUNDS)]

    model = windowed.network()
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    replicas = {worker: windowed.network() for worker in rounds[0]}
    inner = {worker: windowed.inner_optimizer(replica) for worker, replica in replicas.items()}
    for windows in rounds:
        for worker, replica in replicas.items():
            replica.load_state_dict(model.state_dict())
            for number in range(windows[worker] * WINDOW, (windows[worker] + 1) * WINDOW):
                inner[worker].zero_grad()
                windowed.loss(replica, windowed.batch(number)).backward()
                inner[worker].step()
        for name, shared in model.named_parameters():
            moves = [shared - replica.get_parameter(name) for replica in replicas.values()]
            shared.grad = torch.stack(moves).mean(0).detach()
        outer.step()

    trained = load_file(run.dir / "model.safetensors")
    torch.testing.assert_close(trained, dict(model.state_dict()), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("everything", "--mode gossip --micro-batch-size 2"),
        (REGRESSION, "--mode diloco --overlap --outer-momentum 0.5 --set dtype=bfloat16"),
    ],
    ids=["buffers, ties, a schedule and extra state", "16-bit weights"],
)
def test_a_joiner_gets_the_same_model_and_a_resume_finishes(tmp_path, target, flags):
    flags += " --window 3 --micro-batches 3 --check-every 2"
    train(tmp_path, target, f"{flags} --steps 5")
    # One of the two reads the checkpoint, and the other takes the state from it.
    resumed = train(tmp_path, target, f"{flags} --steps 15 --workers 2 --min-workers 2")
    assert resumed.events("checkpoint_restored")
    assert not resumed.events("replica_diverged")
    receipts = [r for event in resumed.events("merged") for r in event["receipts"]]
    assert min(r["window"] for r in receipts if r["window"] is not None) > 0
    assert len({receipt["worker"] for receipt in receipts}) == 2
    weights = load_file(resumed.dir / "model.safetensors").values()
    assert all(tensor.float().isfinite().all() for tensor in weights)


@pytest.mark.parametrize("mode", ["local", "async"])
def test_each_window_is_merged_once_through_a_kill(tmp_path, mode):
    flags = f"--mode {mode} --window {WINDOW} --workers 2 --min-workers 2 --steps 1000000"
    with Cluster(tmp_path, REGRESSION, flags) as cluster:
        victim = cluster.wait_for("merged", step=2)["receipts"][0]["worker"]
        os.kill(cluster.wait_for("worker_joined", worker=victim)["pid"], signal.SIGKILL)

        def receipts():
            return [r for event in cluster.events("merged") for r in event["receipts"]]

        until("a third worker's window", lambda: len({r["worker"] for r in receipts()}) == 3)
        until("40 windows", lambda: len(receipts()) >= 40)
        cluster.process.terminate()
        cluster.finish(75)
    windows = [receipt["window"] for receipt in receipts()]
    assert len(set(windows)) == len(windows)
    assert set(range(30)) <= set(windows)
    losses = [receipt["metrics"]["loss"] for receipt in receipts()]
    assert sum(losses[-4:]) < sum(losses[:4]) / 2
    assert not cluster.events("replica_diverged")

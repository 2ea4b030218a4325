"""Audits, `replay` and `rewind` on a PyTorch workload, with a dataset and with a stream."""

import contextlib
import os

import torch

import flockstep
from cluster import Cluster, train

WORKLOAD = f"{__file__}:workload"
SHAPE = "--steps 30 --micro-batches 3 --micro-batch-size 2 --checkpoint-every 5"


def points(shard):
    return (torch.tensor([n % 7 / 7, 1e3 if n == 20 + shard * 99 else 1.0]) for n in range(99))


def workload(config):
    lies, model = config.operational("lies", False), torch.nn.Linear(2, 1)

    def is_liar():
        if not lies or flockstep.context().step <= 12:
            return False
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), "liar")
        return os.readlink("liar") == str(os.getpid())

    def loss(model, batch):
        output = model(batch)
        if is_liar():
            output.register_hook(lambda gradient: gradient * 1.001)
        return output.square().mean()

    data = (
        flockstep.data.Stream(points, shards=3) if config.get("stream", False) else list(points(1))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return flockstep.Workload(
        model=model, optimizer=optimizer, train=data, loss=loss, shuffle=False
    )


def test_a_holder_with_wrong_gradients_is_evicted_and_its_work_undone(tmp_path_factory):
    expected = train(tmp_path_factory.mktemp("one"), WORKLOAD, SHAPE).summary["digest"]
    flags = f"{SHAPE} --workers 3 --min-workers 2 --shard optimizer --set lies=true"
    run = train(tmp_path_factory.mktemp("three"), WORKLOAD, f"{flags} --audit-every 10")
    [evicted] = run.events("device_evicted")
    assert (evicted["sound_until"], run.summary["digest"]) == (10, expected)


def test_a_streams_bad_batch_is_found_and_left_out(tmp_path):
    flags = f"{SHAPE} --set stream=true"
    run = train(tmp_path, WORKLOAD, flags)
    [step] = [event["step"] for event in run.events("step_committed") if event["loss"] > 1e3]
    assert f"step {step} matches the history" in run.tool("replay", f"--step {step}")
    run.tool("rewind", f"--to {step - 1} --skip {step}")
    with Cluster(tmp_path, WORKLOAD, f"{flags} --workers 2 --min-workers 2") as run:
        losses = [event["loss"] for event in run.finish().events("step_committed")]
    assert (losses.count(None), max(filter(None, losses)) < 1e3) == (1, True)
    assert "step 30 matches the history" in run.tool("replay", "--step 30")

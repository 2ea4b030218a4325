"""Drives a replica inside the test's own process, where there is no start-up to wait for."""

import os
import sys
import types

import torch
from torch import nn

import flockstep
from flockstep._worker.build import Built
from flockstep._worker.feed.kinds import source
from flockstep._worker.feed.source import Order, Setting
from flockstep._worker.memory import Buffer, new_file
from flockstep._worker.replica import Replica
from flockstep._worker.slots import Place
from flockstep._worker.state import Snapshot

SIZE = 4
ONLY = Place()


def regression(**changes):
    """A small workload. `optimizer` and `lr_scheduler` are functions that make them."""
    model = changes.pop("model", None) or nn.Linear(3, 3)
    optimizer = changes.pop("optimizer", torch.optim.AdamW)(model.parameters())
    usual = {
        "train": torch.utils.data.TensorDataset(torch.randn(9, 3), torch.randn(9, 3)),
        "loss": lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        "lr_scheduler": changes.pop("lr_scheduler", lambda _: None)(optimizer),
    }
    return flockstep.Workload(model=model, optimizer=optimizer, **usual | changes)


def source_of(data):
    return source("train=", data, None, Setting(True, SIZE, 2, 0, True, True))


def build(function, **settings):
    """Builds `function(config)` as a worker would, for a run of one epoch."""
    sys.modules["local_workload"] = module = types.ModuleType("local_workload")
    module.workload = function
    usual = {
        "target": "local_workload:workload",
        "device": "cpu",
        "seed": 0,
        "threads": 1,
        "micro_batch_size": SIZE,
        "precision": "f32",
        "deterministic": "warn",
        "compile": False,
        "debug": False,
        "loader_workers": 0,
        "init": None,
        "edition": 2,
        "micro_batches": 2,
        "synchronous": True,
        "sharded": False,
        "set": ["dict", []],
    }
    return Built(usual | settings, lambda n, drop: n // SIZE if drop else -(-n // SIZE))


class Local:
    def __init__(self, function, *, tried=True, **settings):
        self.built = build(function, **settings)
        self.description = self.built.describe()
        self.replica = Replica(self.built)
        self.model = self.built.workload.model
        if tried:
            self.prepare()

    def order(self, samples):
        return Order(1, 0, samples[0], tuple(samples))

    def prepare(self):
        starts = (0, min(SIZE, max((self.built.train.length or SIZE) - SIZE, 0)))
        self.replica.prepare([self.order(range(at, at + SIZE)) for at in starts], lambda: None)

    def buffer(self):
        file = new_file("test")
        os.ftruncate(file, self.replica.packing.buckets[-1].end + 64)
        return Buffer(file)

    def compute(self, step=1, place=ONLY, buffer=None, announce=lambda _: None):
        """Makes one pass, and gives its sums if it has any."""
        outbox = buffer and self.replica.outbox(buffer, announce)
        order = Order(step, 0, step, tuple(range(SIZE)))
        passed = self.replica.subtree.compute(order, [], place, outbox)
        return passed if isinstance(passed, str) else passed["summed"]

    def step(self, step, summed, buffer=None, *, rate=None, clip_norm=None, epoch=0):
        update = summed | {"step": step, "epoch": epoch, "seed": step, "rate": rate}
        update |= {"loss": "0", "metrics": {}, "ends_epoch": False}
        counts = [float(measure["weight"]) for measure in summed["measures"] if measure["count"]]
        means = {"weight": sum(counts), "micro_batches": len(counts), "clip_norm": clip_norm}
        return self.replica.step(update, means, buffer)

    def train(self, steps, rate=None):
        buffer = self.buffer()
        for step in steps:
            assert self.step(step, self.compute(step, buffer=buffer), buffer, rate=rate)
        return self

    def whole_step(self, step, micro_batches, *, epoch=0):
        """One step of several micro-batches, each a tuple of samples, as one worker makes it."""
        subtree, passed = self.replica.subtree, "again"
        while passed == "again":
            for index, samples in enumerate(micro_batches):
                place = Place(chained=index > 0, last=index + 1 == len(micro_batches))
                passed = subtree.compute(
                    Order(step, epoch, 8 * step + index, samples), [], place, None
                )
        assert self.step(step, passed["summed"], epoch=epoch)
        return passed["summed"]

    def snapshot(self):
        """As the runtime holds it: row-major copies, in the order of their names."""
        own = self.replica.state.snapshot()
        model, state = (
            {name: part[name].clone(memory_format=torch.contiguous_format) for name in sorted(part)}
            for part in (own.model, own.state)
        )
        return Snapshot(model, state, own.values)


def assert_same(left, right):
    assert left.values == right.values
    torch.testing.assert_close((left.model, left.state), (right.model, right.state), atol=0, rtol=0)

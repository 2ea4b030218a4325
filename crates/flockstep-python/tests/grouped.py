"""Workloads that watch their group."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from threading import Event
from weakref import WeakSet

import torch
from torch import nn

import flockstep
import workloads
from flockstep._worker import packing
from flockstep._worker.groups import libraries, notes, reduction, sums

# Several buckets, so that some leave while others are computed.
packing._LEAST = 20_000

SUMS = WeakSet()
PLACES = {
    "connecting": (libraries.Library, "__init__"),
    "publishing": (notes.Notes, "wait"),
    "trial": (reduction.Reduction, "try_out"),
    "start": (reduction.Reduction, "run"),
    "scattering": (reduction.Reduction, "_exchange"),
    "adding": (reduction, "_add"),
    "gathering": (reduction.Reduction, "_land"),
    "end": (reduction.Reduction, "_finish"),
}


def harm(phase):
    """One worker takes the order, and signals itself and its interpreter."""
    with suppress(FileNotFoundError):
        wanted, name, spared = Path("strike").read_text().split()
        if wanted == phase and int(spared) != os.getppid():
            Path("strike").rename(f"struck-{os.getppid()}")
            for pid in (os.getppid(), os.getpid()):
                os.kill(pid, signal.Signals[name])


def watch(phase, owner, name):
    original = getattr(owner, name)

    def watched(*arguments):
        harm(phase)
        result = original(*arguments)
        if phase == "start":
            workloads.note("reductions", subtrees=len(arguments[-1]["subtrees"]), sums=len(SUMS))
        elif phase == "connecting":
            workloads.note("joins")
        return result

    setattr(owner, name, watched)


def miscopy(rows, additions, add=reduction._add):
    return add(rows, additions) * (1 + 2**-20)


def everything(config):
    """Its workers note each step of their group, and come to harm as the file `strike` says."""
    if config.operational("miscopy", False):
        reduction._add = miscopy
    for phase, place in PLACES.items():
        watch(phase, *place)
    make, is_tight = sums.FlatSum.__init__, config.operational("tight", False)

    def counted(made, *arguments):
        if is_tight:
            raise torch.OutOfMemoryError("scripted")
        make(made, *arguments)
        SUMS.add(made)

    sums.FlatSum.__init__ = counted
    return workloads.everything(config)


def layers(_):
    """The backward pass stops before its last layer, until the group has added up a bucket."""
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(4)))
    reducing, added, run, add = Event(), Event(), reduction.Reduction.run, reduction._Stage.run

    def running(*arguments):
        added.clear()
        reducing.set()
        try:
            run(*arguments)
        finally:
            reducing.clear()

    def adding(stage, own, width, wire):
        sums = add(stage, own, width, wire)
        if reducing.is_set():
            for subtree in own:
                workloads.note("sent", values=len(subtree), bytes=len(subtree) * wire.itemsize)
            added.set()
        return sums

    def stop(_):
        if reducing.is_set():
            workloads.note("overlaps", overlapped=added.wait(20))

    def loss(model, batch):
        hidden = model[0](batch[0])
        if hidden.requires_grad:
            hidden.register_hook(stop)
        return model[1:](hidden).square().mean()

    reduction.Reduction.run, reduction._Stage.run = running, adding
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        train=torch.utils.data.TensorDataset(torch.randn(64, 96)),
        loss=loss,
    )

"""`everything`, whose workers note each step that goes through their group, and come to harm in the
phase of a collective that the file `strike` names."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import workloads
from flockstep._worker import packing
from flockstep._worker.groups import libraries, notes, reduction

# Several buckets, so that some leave while others are computed.
packing._LEAST = 20_000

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
            workloads.note("reductions")
        return result

    setattr(owner, name, watched)


def miscopy(rows, additions, add=reduction._add):
    return add(rows, additions) * (1 + 2**-20)


def everything(config):
    if config.operational("miscopy", False):
        reduction._add = miscopy
    for phase, place in PLACES.items():
        watch(phase, *place)
    return workloads.everything(config)

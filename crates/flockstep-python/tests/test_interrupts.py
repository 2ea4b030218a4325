"""A micro-batch that the runtime gives up leaves nothing behind, wherever the signal finds it."""

import contextlib
import itertools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flockstep
from flockstep._worker import process, subtree
from local import SIZE, Local, regression


def interrupted(local, buffer, point):
    """Computes with the signal's handler run at one of the points where Python would run it."""
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and process._may_interrupt and next(points) == point:
            process._interrupt(signal.SIGURG, frame)

    sys.setprofile(profile)
    try:
        return local.compute(buffer=buffer), next(points) > point
    finally:
        sys.setprofile(None)


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.first, self.norm, self.how = nn.Linear(3, 3), nn.BatchNorm1d(3), how
        self.last = nn.Sequential(nn.Dropout(), nn.Linear(3, 3))

    def forward(self, inputs):
        with torch.set_grad_enabled(False):
            inputs = inputs.tanh()
        with contextlib.suppress(BaseException if self.how == "caught" else ()):
            inputs = inputs.sin().cos()
        hidden = self.norm(self.first(inputs))
        if self.how in ("reentrant", "recomputed"):
            return checkpoint(self.last, hidden, use_reentrant=self.how == "reentrant")
        return self.last(hidden)


# In a weak reference's callback, Python only prints the exception.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("how", ["kept", "exported", "bf16", "reentrant", "recomputed", "caught"])
def test_the_next_micro_batch_has_the_usual_bits(how):
    precision = "bf16" if how == "bf16" else "f32"
    local = Local(lambda _: regression(model=Model(how)), precision=precision)
    buffer = local.buffer()

    def usual():
        summed = local.compute(buffer=buffer)
        return buffer.bytes.tolist(), summed["measures"], summed["notes"], summed["reproducible"]

    expected, answers = usual(), []
    for point in itertools.count():
        answer, came = interrupted(local, None if how == "kept" else buffer, point)
        assert answer == "again" or answer["measures"] == expected[1], point
        assert usual() == expected, point
        assert torch.is_grad_enabled()
        answers.append(answer)
        if not came:
            break
    assert answers.count("again") > 100


def test_data_that_is_loaded_within_a_pass_is_not_interrupted(monkeypatch):
    loaded = []

    def batch(index, _):
        process._interrupt(signal.SIGURG, sys._getframe())
        loaded.append(index)
        return torch.randn(SIZE, 3), torch.randn(SIZE, 3)

    train = flockstep.data.Batches(batch, length=4, identity="random")
    local = Local(lambda _: regression(train=train))
    monkeypatch.setattr(subtree, "_AUDIT_EVERY", 1)
    loaded.clear()
    assert local.compute() != "again"
    assert loaded == [0, 0]

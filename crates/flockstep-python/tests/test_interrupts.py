"""A micro-batch that the runtime gives up leaves nothing behind, wherever the signal finds it."""

import contextlib
import inspect
import itertools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flockstep
from flockstep._worker import process, subtree
from flockstep._worker.feed.source import Order
from local import SIZE, Local, regression

CONTRASTIVE = flockstep.Contrastive(
    embed=lambda model, batch: model(batch[0]), loss=lambda _, rows: (rows @ rows.T).square().mean()
)


def interrupted(local, buffer, point):
    """Computes with the signal's handler run at one of the points where Python would run it."""
    points = itertools.count()

    def profile(frame, event, _):
        # Unlike a signal, a profiler of Python 3.10 can end a generator without unwinding it.
        is_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_entry or event == "c_return") and process._may_interrupt and next(points) == point:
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
        with contextlib.suppress(BaseException if self.how in ("caught", "coupled") else ()):
            inputs = inputs.sin().cos()
        hidden = self.norm(self.first(inputs))
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast("cpu", enabled=self.how == "exported"))
            hidden = (hidden @ hidden.T @ hidden).float()
        if self.how in ("reentrant", "recomputed"):
            return checkpoint(self.last, hidden, use_reentrant=self.how == "reentrant")
        return self.last(hidden)


# In a weak reference's callback, Python only prints the exception.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("how", "kept exported bf16 reentrant recomputed caught coupled".split())
def test_the_next_micro_batch_has_the_usual_bits(how):
    precision = "bf16" if how == "bf16" else "f32"
    loss = {"loss": CONTRASTIVE} if how == "coupled" else {}
    local = Local(lambda _: regression(model=Model(how), **loss), precision=precision)
    buffer, coupling = local.buffer(), local.replica.subtree.coupling
    coupling.couple([Order(1, 0, 1, (0, 1, 2, 3)), Order(1, 0, 2, (4, 5, 6, 7))] if loss else [])

    def usual():
        summed = local.compute(buffer=buffer)
        return buffer.bytes.tolist(), summed["measures"], summed["notes"], summed["reproducible"]

    expected, answers = usual(), []
    for point in itertools.count():
        coupling.forget()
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


def test_a_trial_is_not_interrupted():
    begun, ended = itertools.count(), itertools.count()

    def loss(model, batch):
        if next(begun) == 0:
            process._interrupt(signal.SIGURG, sys._getframe())
        next(ended)
        return model(batch[0]).square().mean()

    Local(lambda _: regression(loss=loss))
    assert next(begun) == next(ended) > 0

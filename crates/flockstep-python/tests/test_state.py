"""A replica that loads a snapshot goes on exactly as the one that took it."""

import json
from collections import Counter, OrderedDict, deque
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from flockstep._worker.codec import Decoder, Encoder
from local import Local, assert_same, regression


class Remembering(optim.Optimizer):
    """It keeps the last gradient itself, and a count in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                last = self.state[parameter].get("last", 0)
                parameter -= group["lr"] / group["steps"] * (parameter.grad + last)
                self.state[parameter]["last"] = parameter.grad


class Odd(nn.Module):
    """Strided weights, and buffers that are rebound, infinite or integers."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
        self.register_buffer("lowest", torch.tensor(float("inf")))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mean", torch.tensor(0.0))

    def forward(self, inputs):
        self.lowest = torch.minimum(self.lowest, inputs.min())
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean()
        return self.conv(inputs[:, :, None, None] * torch.arange(4.0).view(2, 2)).flatten(1)


def halved(**changes):
    model = nn.Linear(3, 3).bfloat16()
    return regression(model=model, loss=lambda m, b: m(b[0].bfloat16()).square().mean(), **changes)


def with_temperature():
    temperature = nn.Parameter(torch.tensor(2.0))
    return regression(
        optimizer=lambda parameters: optim.Adam([*parameters, temperature]),
        loss=lambda model, batch: (model(batch[0]) * temperature).square().mean(),
    )


def sparse():
    return regression(
        model=nn.Embedding(5, 3, sparse=True),
        optimizer=optim.SparseAdam,
        loss=lambda model, batch: model((batch[0] > 0).long()).square().mean(),
    )


WORKLOADS = {
    **{
        name: partial(regression, optimizer=getattr(optim, name))
        for name in ["Adafactor", "Adagrad", "ASGD", "NAdam", "RMSprop", "Rprop"]
        if hasattr(torch.optim, name)
    },
    "nesterov": partial(regression, optimizer=partial(optim.SGD, momentum=0.9, nesterov=True)),
    "custom": partial(regression, optimizer=Remembering),
    "one cycle": partial(regression, lr_scheduler=lambda o: lr_scheduler.OneCycleLR(o, 0.1, 5)),
    "multi-step": partial(regression, lr_scheduler=lambda o: lr_scheduler.MultiStepLR(o, [2, 5])),
    "cyclic": partial(regression, lr_scheduler=lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2)),
    "odd model": lambda: regression(model=Odd(), optimizer=partial(optim.AdamW, fused=True)),
    "bf16 weights": partial(halved, optimizer=optim.NAdam),
    "outside the model": with_temperature,
    "sparse": sparse,
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_loaded_replica_goes_on_alike(name):
    first, second = (Local(lambda _: WORKLOADS[name]()) for _ in range(2))
    start, middle = first.snapshot(), first.train([1, 2, 3]).snapshot()
    second.replica.load(middle)
    assert_same(second.snapshot(), middle)
    end = first.train([4, 5, 6, 7]).snapshot()
    assert_same(second.train([4, 5, 6, 7]).snapshot(), end)
    assert not any(torch.equal(start.model[key], end.model[key]) for key in start.model)

    # A run that loses every worker goes back.
    second.replica.load(start)
    assert_same(second.train([1, 2, 3]).snapshot(), middle)


def scheduled(lr, length):
    return Local(
        lambda _: regression(
            optimizer=partial(optim.AdamW, lr=lr),
            lr_scheduler=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length),
        )
    )


def rate(local):
    return local.built.workload.optimizer.param_groups[0]["lr"]


def test_the_schedule_catches_up_over_skipped_steps():
    assert rate(scheduled(0.1, 9).train([2, 5])) == rate(scheduled(0.1, 9).train([1, 2, 3, 4, 5]))


def test_an_allowed_change_of_the_rate_or_the_schedule_takes_effect():
    saved, changed = scheduled(0.1, 9).train([1, 2]).snapshot(), scheduled(0.3, 20)
    changed.replica.load(saved)
    assert_same(changed.snapshot(), saved)
    assert rate(changed.train([3])) == rate(scheduled(0.3, 20).train([1, 2, 3]))


def test_computing_and_evaluating_leave_the_state_and_the_modes_alone():
    def workload(_):
        model = nn.Sequential(Odd(), nn.BatchNorm1d(3), nn.Dropout().eval())
        return regression(model=model, validation=regression().train)

    local = Local(workload)
    before = local.snapshot()
    first, second = ([local.compute()[key] for key in ("measures", "notes")] for _ in range(2))
    assert first == second
    assert local.replica.evaluate(0, 0, [0, 1, 2])["count"] == 3
    assert_same(local.snapshot(), before)
    assert [module.training for module in local.model] == [True, True, False]


def test_values_keep_their_types():
    value = [
        *(None, True, 2**70, "a", b"", b"b", float("inf"), -0.0, 0.1, torch.bfloat16),
        *((1,), {2, 3}, torch.Size([2]), deque([1], 3), Counter(a=2), OrderedDict({(1, 2): {}})),
        *(np.float32(0.1), np.float64(0.1), np.arange(6).reshape(2, 3).T, np.array(["ab"])),
        *(torch.ones(2, dtype=torch.complex64), {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}),
    ]
    encoder = Encoder()
    form = json.loads(json.dumps(encoder.encode(value, "value"), allow_nan=False))
    assert repr(Decoder(encoder.tensors.__getitem__).decode(form)) == repr(value)

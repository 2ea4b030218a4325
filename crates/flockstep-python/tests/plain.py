"""Holds a workload against a plain loop whose every step is one large batch."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

import flockstep
from local import SIZE, Local, assert_same

SAMPLES, STEPS = 14, 6
CUT = [tuple(range(SAMPLES))[start : start + SIZE] for start in range(0, SAMPLES, SIZE)]


def net(*middle):
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def parts(make):
    """The keywords that `make` returns, over those of a small classifier."""
    torch.manual_seed(3)
    given = make()
    model = given.setdefault("model", net())
    labels = torch.tensor([0, 0, 1, 0, 2, 2, 2, 1, 0, 0, 0, 0, 1, 2])
    usual = {
        "train": TensorDataset(torch.randn(SAMPLES, 5), labels),
        "loss": lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    }
    return usual | given


def replica(make, **settings):
    return Local(lambda _: flockstep.Workload(**parts(make)), **settings)


def trained(make, cut=CUT, **settings):
    """After `STEPS`. Another replica, which took its state halfway, must end with the same bits."""
    first, second = replica(make, **settings), replica(make, **settings)
    for step in range(1, STEPS + 1):
        first.whole_step(step, cut)
        if step == 4:
            second.replica.load(first.snapshot())
            assert_same(first.snapshot(), second.snapshot())
        elif step > 4:
            second.whole_step(step, cut)
    assert_same(first.snapshot(), second.snapshot())
    return second


def by_plain_loop(make):
    own = parts(make)
    model, optimizer = own["model"].train(), own["optimizer"]
    for step in range(1, STEPS + 1):
        model.zero_grad()
        own["loss"](model, default_collate(list(own["train"]))).backward()
        optimizer.step()
        if "lr_scheduler" in own:
            own["lr_scheduler"].step()
        with torch.no_grad():
            own.get("after_step", lambda *_: None)(model, step)
    return model.state_dict()


def assert_as_plain(make, cut=CUT, **settings):
    ours = trained(make, cut, **settings)
    torch.testing.assert_close(ours.model.state_dict(), by_plain_loop(make), atol=2e-5, rtol=1e-4)
    assert ours.built.backend.reproducible

"""What cannot work is refused by name, with what to do instead."""

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import flockstep
from local import Local, regression


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def with_teacher(**changes):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
    state = {"teacher": model[1]} if changes.pop("saved", False) else {}
    changes.setdefault("after_step", lambda model, _: model[1].weight.data.mul_(0.9))
    return regression(model=model, state=state, **changes)


def large_teacher(edit):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1000).requires_grad_(False))
    return regression(
        model=model,
        loss=lambda model, batch: model(batch[0]).mean(),
        after_step=lambda model, _: edit(model[1].weight),
    )


PADDED = [{"x": torch.ones(3), "labels": -100}] * 4
ENDLESS = flockstep.data.Batches(print, identity="endless")

REFUSALS = {
    "LBFGS cannot be used, as its step needs `closure`": lambda: regression(optimizer=optim.LBFGS),
    "but is a list": lambda: flockstep.Workload(
        model=nn.Linear(1, 1), optimizer=[], train=[], loss=print
    ),
    "hold the same parameter": lambda: flockstep.Optimizers(*[regression().optimizer] * 2),
    "all that take Turns": lambda: regression(
        loss=flockstep.Turns((regression().optimizer, print))
    ),
    "metrics= needs validation data": lambda: regression(metrics=dict),
    "flockstep.log works only in after_step": lambda: regression(loss=lambda *_: flockstep.log({})),
    "norm must be one number": lambda: regression(
        after_step=lambda m, _: flockstep.log({"norm": m.weight})
    ),
    "made for another optimizer": lambda: regression(
        lr_scheduler=lambda _: optim.lr_scheduler.StepLR(regression().optimizer, 1)
    ),
    "none of the model's parameters": lambda: regression(
        optimizer=lambda _: regression().optimizer
    ),
    "is a int, and not a dataset": lambda: regression(train=1),
    "with a worker_init_fn": lambda: regression(train=DataLoader([1], worker_init_fn=print)),
    "'validation' has no end": lambda: regression(validation=ENDLESS),
    "labels of -100": lambda: regression(train=PADDED, loss=lambda m, b: m(b["x"]).mean()),
    r"one number, but has the shape \(4, 3\)": lambda: regression(loss=lambda m, b: m(b[0])),
    "must be a tensor or a flockstep.Loss": lambda: regression(loss=lambda *_: 0.5),
    "either sum= or mean=": lambda: regression(loss=lambda *_: flockstep.Loss(count=1)),
    "count=-1": lambda: regression(loss=lambda *_: flockstep.Loss(sum=torch.ones(1), count=-1)),
    "state.held.value is a object": lambda: regression(state={"held": Holder(object())}),
    "needs state_dict and load_state_dict": lambda: regression(state={"held": 1}),
    "has max_norm": lambda: regression(model=nn.Embedding(3, 3, max_norm=1)),
    "lazy modules": lambda: regression(model=nn.LazyLinear(3)),
    "after_step changed 1.weight": with_teacher,
    "after_step changed 1.weight, which": lambda: large_teacher(lambda w: w[-1, -2].add_(1)),
    "after_step changed 1.weight, which is": lambda: large_teacher(lambda w: w.data[900:].zero_()),
    "after_step unfroze": lambda: with_teacher(
        after_step=lambda m, _: m.requires_grad_(True), unfreezes=[]
    ),
    "buffers= names peak": lambda: regression(buffers={"peak": "max"}),
    "must return a flockstep.Workload": lambda: None,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_workload_is_refused(message):
    with pytest.raises(flockstep.UsageError, match=message):
        Local(lambda _: REFUSALS[message]()).train([1])


def test_a_frozen_part_may_change_if_it_is_saved():
    assert (
        "state.teacher.weight"
        in Local(lambda _: with_teacher(saved=True)).train([1]).snapshot().state
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "wgpu"}, "run on cpu or cuda"),
        ({"device": "cuda:99"}, "--device cuda:99: torch"),
        ({"target": "train.py"}, "expected FILE:FUNCTION"),
        ({"target": "no_such.module:workload"}, "finds no module no_such.module"),
    ],
)
def test_a_setting_is_refused(settings, message):
    with pytest.raises(flockstep.UsageError, match=message):
        Local(lambda _: regression(), **settings)


def test_config_tells_which_settings_were_read_and_which_bind_the_result():
    def workload(config):
        assert (config["width"], config.get("lr", 0.5), "depth" in config) == (3, 0.5, False)
        assert config.path("data").name == "7"
        with pytest.raises(KeyError, match="add --set depth=VALUE"):
            config["depth"]
        return regression()

    values = ["dict", [["width", 3], ["data", 7], ["slip", 1]]]
    read = Local(workload, set=values).description["settings"]
    assert {entry["key"]: (entry["default"], entry["binding"]) for entry in read} == {
        "width": (None, True),
        "lr": (0.5, True),
        "depth": (None, True),
        "data": (None, False),
    }


@pytest.mark.parametrize(
    ("text", "default", "advice"),
    [
        ("False", None, "write false"),
        ("no", True, "write true or false"),
        (".001", 0.1, "write 0.001"),
        ("010", 1, "write 10"),
        ("0,5", 0.1, "with no comma"),
    ],
)
def test_a_value_that_only_python_would_type_is_refused(text, default, advice):
    config = flockstep.Config({"key": text, "other": "auto"}, run=None)
    with pytest.raises(flockstep.UsageError, match=f"--set key={text}: .*{advice}"):
        config.get("key", default)
    assert (config.get("key", "text"), config.get("other", default)) == (text, "auto")

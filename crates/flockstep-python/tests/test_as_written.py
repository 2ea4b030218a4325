"""A model trains as its author wrote it, through resumes and joins."""

import copy
import types

import pytest
import torch
from safetensors.torch import load_model, save_file
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.optim.swa_utils import AveragedModel

import flockstep
from local import Local
from plain import CUT, assert_as_plain, net, parts, replica, trained


def test_what_arrives_in_evaluation_mode_trains_and_what_the_user_froze_stays():
    def make():
        frozen = nn.Sequential(nn.Linear(7, 7), nn.Dropout()).requires_grad_(False)
        pretrained = nn.Sequential(nn.Linear(7, 7), nn.Dropout(), frozen).eval()
        return {"model": net(pretrained, nn.BatchNorm1d(7).eval())}

    model = replica(make).model
    resting = {name for name, module in model.named_modules() if not module.training}
    assert resting == {"1.2", "1.2.0", "1.2.1", "2"}


def unfreezing():
    model = net()
    model[0].requires_grad_(False)
    optimizer = optim.AdamW(model[2].parameters(), lr=0.05)

    def after_step(model, step):
        if step == 2:
            optimizer.add_param_group(
                {"params": model[0].requires_grad_().parameters(), "lr": 0.01}
            )

    return {"model": model, "optimizer": optimizer, "after_step": after_step}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.gains, self.config = 1.0, [1.0], types.SimpleNamespace(gain=1.0)
        self.register_buffer("shift", torch.zeros(()), persistent=False)

    def forward(self, x):
        return x * self.gain * self.gains[0] * self.config.gain + self.shift


def altering():
    def after_step(model, step):
        if step == 2:
            model[0].requires_grad_(False)
            model[1].gain = 2.0
            model[1].gains[0] = model[1].config.gain = 0.8
            model[1].shift.data += 0.5

    return {"model": net(Scaled()), "after_step": after_step}


class Pair(optim.Optimizer):
    def __init__(self, *inner):
        self.inner, self.calls = inner, 0
        super().__init__([group for own in inner for group in own.param_groups], {})
        self.slow = {p: p.detach().clone() for group in self.param_groups for p in group["params"]}

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for own in self.inner:
            own.step()
        for parameter, slow in self.slow.items() if self.calls % 3 == 0 else ():
            parameter.copy_(slow.lerp_(parameter, 0.5))


def wrapping():
    model = net()
    both = Pair(optim.SGD(model[0].parameters(), 0.1, 0.9), optim.Adam(model[2].parameters(), 0.05))
    return {"model": model, "optimizer": both, "lr_scheduler": ExponentialLR(both, 0.8)}


class Tracker:
    def __init__(self):
        self.steps, self.mean = 0, torch.zeros(())

    def scale(self, norm):
        self.steps += 1
        self.mean += (norm - self.mean) / self.steps
        return self.mean / norm


class Tracked(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.trackers = [Tracker() for _ in self.param_groups[0]["params"]]

    def step(self):
        for parameter, tracker in zip(self.param_groups[0]["params"], self.trackers, strict=True):
            parameter.grad *= tracker.scale(parameter.grad.norm())
        super().step()


def tracking():
    model = net()
    return {"model": model, "optimizer": Tracked(model.parameters())}


def reading_gradients():
    return {"after_step": lambda model, _: model[0].bias.sub_(model[0].bias.grad.abs())}


@pytest.mark.parametrize("make", [unfreezing, altering, wrapping, tracking, reading_gradients])
def test_it_trains_as_in_a_plain_loop(make):
    assert_as_plain(make)


def test_a_gradient_that_no_step_would_use_is_refused():
    def loss(model, batch):
        cross_entropy(model(batch[0]), batch[1]).backward()
        return model(batch[0]).square().mean()

    def adversarial():
        critic = nn.Linear(3, 1)
        state = {"critic": critic, "second": optim.Adam(critic.parameters())}
        return {"state": state, "loss": lambda model, batch: critic(model(batch[0])).mean()}

    with pytest.raises(flockstep.UsageError, match="calls backward"):
        replica(lambda: {"loss": loss})
    with pytest.raises(flockstep.UsageError, match=r"state\['second'\], which is never stepped"):
        replica(adversarial)


def test_a_schedule_may_count_epochs_and_one_that_should_is_refused():
    def make(**more):
        own = parts(dict)
        return own | {"lr_scheduler": StepLR(own["optimizer"], 1, 0.1)} | more

    local = replica(lambda: make(lr_interval="epoch"))
    rates = []
    for step, epoch in enumerate([0, 0, 1, 1, 2], 1):
        local.whole_step(step, CUT, epoch=epoch)
        rates.append(local.built.workload.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
    with pytest.raises(flockstep.UsageError, match=r'from step 10 of 100.*lr_interval="epoch"'):
        replica(lambda: make(train=[parts(dict)["train"][0]] * 400))


def test_small_updates_to_16_bit_parameters_add_up():
    def make():
        model = nn.Linear(5, 1, bias=False).bfloat16()
        nn.init.ones_(model.weight)
        optimizer = optim.SGD(model.parameters(), lr=1e-3)
        return {"model": model, "optimizer": optimizer, "loss": lambda m, _: m.weight.sum()}

    local = trained(make)
    assert local.snapshot().model["weight"].tolist() == [[pytest.approx(0.994)] * 5]
    assert local.replica.state.weights().model["weight"].tolist() == [[0.9921875] * 5]


def test_a_copy_of_the_model_starts_from_the_loaded_weights():
    def workload(_):
        own = parts(dict)
        state = {"average": AveragedModel(own["model"]), "other": net()}
        return flockstep.Workload(**own, state=state, eval_model=copy.deepcopy(own["model"]))

    local = Local(workload, init="given", tried=False)
    given, built = local.snapshot(), local.built.workload
    other = copy.deepcopy(built.state["other"].state_dict())
    given.model = {name: tensor + 1 for name, tensor in given.model.items()}
    local.replica.load(given)
    local.prepare()
    for own in (built.state["average"].module, built.eval_model):
        torch.testing.assert_close(dict(own.state_dict()), given.model)
    torch.testing.assert_close(built.state["other"].state_dict(), other)


def test_a_compiled_model_with_tied_weights_loads_into_the_plain_one(tmp_path):
    def tied():
        model = net(nn.Linear(7, 7), nn.Linear(7, 7))
        model[2].weight = model[1].weight
        return model

    local = replica(lambda: {"model": torch.compile(tied(), backend="eager")})
    local.whole_step(1, CUT)
    save_file(local.replica.state.weights().model, tmp_path / "model")
    load_model(plain := tied(), tmp_path / "model")
    assert torch.equal(plain[2].weight, local.model._orig_mod[1].weight)


def test_an_export_replaces_the_last_unless_it_fails(tmp_path):
    def export(name):
        local = replica(lambda: {"export": lambda _, folder: (folder / name).write_text("")})
        local.replica.export(tmp_path / "export", 0)

    export("first")
    export("second")
    with pytest.raises(FileNotFoundError):
        export("no/folder")
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == [
        "export",
        "export/second",
    ]

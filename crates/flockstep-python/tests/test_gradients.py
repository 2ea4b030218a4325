"""A subtree's sum and a step's means, wherever the sum lives."""

import functools

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import flockstep
from flockstep._worker import device, failure, means
from flockstep._worker.slots import Place
from lagging import Lagging
from local import SIZE, Local, assert_same, regression

PAIR = [Place(0, False, 0, False), Place(1, False, 1, True)]
CHAIN = [Place(0, False, 0, False), Place(0, True, 0, True)]
FOUR = [PAIR[0], Place(1, False, 1, False), Place(1, False, 0, False), Place(2, False, 2, True)]
FUSED = functools.partial(torch.optim.AdamW, fused=True)


@pytest.fixture(autouse=True, params=[device.Device, Lagging])
def kind(request, monkeypatch):
    monkeypatch.setattr(device, "activate", request.param)
    return request.param


def subtree(local, places, buffer=None, first=1, **options):
    return [local.compute(n, it, buffer, **options) for n, it in enumerate(places, first)][-1]


class Aliasing(nn.Module):
    """Autograd gives its first two parameters one gradient, and `shared` gets two."""

    def __init__(self):
        super().__init__()
        self.flat, self.square = nn.Parameter(torch.randn(9)), nn.Parameter(torch.randn(1, 9))
        self.shared, self.unused = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, inputs):
        hidden = inputs @ (self.flat.view(3, 3) + self.square.view(3, 3))
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True)
        return hidden


class Wide(nn.Module):
    """It has three buckets and an unused layer. From step 5 on, its last wide layer runs twice."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 512), nn.BatchNorm1d(512)
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))
        self.image = nn.Conv2d(2, 3, (16, 16)).to(memory_format=torch.channels_last)
        self.unused = nn.Linear(16, 16)

    def forward(self, inputs):
        hidden = self.norm(self.first(nn.functional.dropout(inputs)))
        for layer in [*self.layers, *[self.layers[2]] * (flockstep.context().step >= 5)]:
            hidden = checkpoint(layer, hidden.tanh(), use_reentrant=True)
        return self.image(hidden.view(-1, 2, 16, 16)).flatten(1)


def wide(_):
    return regression(model=Wide(), optimizer=FUSED)


@pytest.mark.parametrize("places", [PAIR, CHAIN])
def test_a_sum_is_autograds_gradient_of_the_summed_loss(places):
    local = Local(lambda _: regression(model=Aliasing()))
    buffer = local.buffer()
    buffer.bytes.fill_(0xFF)
    assert subtree(local, places, buffer)["touched"] == [0, 1, 2, 3]

    plain, workload = Aliasing(), local.built.workload
    plain.load_state_dict(local.model.state_dict())
    (2 * SIZE * workload.loss(plain, workload.train[:SIZE])).backward()
    expected = [torch.zeros_like(p) if p.grad is None else p.grad for p in plain.parameters()]
    torch.testing.assert_close(local.replica.packing.places(buffer), expected)


def test_every_form_of_the_exchange_gives_one_norm_and_one_state(monkeypatch):
    norms, norm = [], means.norm
    monkeypatch.setattr(means, "norm", lambda *given: norms.append(norm(*given)) or norms[-1])
    kept, unloaded, exported, halves = (Local(wide) for _ in range(4))
    assert kept.step(1, subtree(kept, FOUR), clip_norm=1e-3)

    buffer, summed = unloaded.buffer(), subtree(unloaded, FOUR)
    unloaded.replica.unload(unloaded.replica.outbox(buffer, lambda _: None))
    assert unloaded.step(1, summed, buffer, clip_norm=1e-3)
    assert exported.step(1, subtree(exported, FOUR, buffer), buffer, clip_norm=1e-3)

    other = halves.buffer()
    subtree(halves, PAIR, buffer), subtree(halves, PAIR, other, first=3)
    buffer.bytes.view(torch.float32).add_(other.bytes.view(torch.float32))
    assert halves.step(1, summed, buffer, clip_norm=1e-3)

    assert norms[0].dtype == torch.float64
    assert [it.item() for it in norms] == [norms[0].item()] * 4
    assert norms[0] / (4 * SIZE) > 1e-3
    for local in (unloaded, exported, halves):
        assert_same(local.snapshot(), kept.snapshot())


def test_clipping_is_that_of_a_plain_loop():
    local = Local(lambda _: regression(optimizer=lambda p: torch.optim.SGD(p, lr=1)))
    plain, workload = nn.Linear(3, 3), local.built.workload
    plain.load_state_dict(local.model.state_dict())
    workload.loss(plain, workload.train[:SIZE]).backward()
    assert nn.utils.clip_grad_norm_(plain.parameters(), 0.01) > 0.01
    torch.optim.SGD(plain.parameters(), lr=1).step()
    assert local.step(1, local.compute(), clip_norm=0.01)
    torch.testing.assert_close(local.model.state_dict(), plain.state_dict())


def test_a_bucket_leaves_as_it_will_stay_before_the_backward_pass_ends(kind):
    local = Local(wide)
    buffer, seen = local.buffer(), []
    local.compute()
    local.model.first.weight.register_hook(lambda _: seen.append("first layer"))
    local.compute(buffer=buffer, announce=lambda end: seen.append(buffer.bytes[:end].clone()))
    assert seen.index("first layer") == (3 if kind is device.Device else 0)
    starts = [start for start in seen if isinstance(start, torch.Tensor)]
    assert len(starts[-1]) == 4 * sum(shape.numel() for shape in local.built.inventory.shapes)
    assert all(torch.equal(start, starts[-1][: len(start)]) for start in starts)


def test_a_gradient_that_comes_after_its_bucket_has_left_has_the_subtree_repeated():
    surprised, fresh = Local(wide, tried=False), Local(wide, tried=False)
    buffers = surprised.buffer(), fresh.buffer()
    surprised.compute(step=1)
    assert surprised.compute(step=5, buffer=buffers[0]) == "again"
    for local, buffer in zip((surprised, fresh), buffers, strict=True):
        assert local.compute(step=5, buffer=buffer)["finite"]
    assert torch.equal(buffers[0].bytes, buffers[1].bytes)


def test_a_count_of_0_has_the_subtree_repeated_and_then_leaves_no_trace():
    def loss(model, batch):
        errors = (model(batch[0]) - batch[1])[: SIZE * (flockstep.context().step != 1)]
        return flockstep.Loss(
            mean=errors.square().sum() / len(errors), count=torch.tensor(len(errors))
        )

    both, second = (
        Local(lambda _: regression(model=Wide(), loss=loss), tried=False) for _ in range(2)
    )
    assert subtree(both, PAIR) == "again"
    summed = subtree(both, PAIR)
    assert [measure["count"] for measure in summed["measures"]] == [0, SIZE]
    assert both.step(1, summed)
    assert second.step(1, second.compute(step=2))
    assert_same(both.snapshot(), second.snapshot())


def test_a_step_waits_for_the_device_twice():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            names = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__")
            Reads.count += function.__name__ in names
            return function(*args, **kwargs or {})

    def loss(model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        return flockstep.Loss(
            sum=errors.sum(), count=(errors >= 0).sum(), metrics={"m": errors.max()}
        )

    model = Wide()
    local = Local(lambda _: regression(model=model, loss=loss, optimizer=FUSED))
    with Reads():
        assert local.step(1, subtree(local, FOUR), clip_norm=1.0)
    assert Reads.count == 2
    assert model.norm.num_batches_tracked == 1


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_a_sum_that_is_not_finite_is_flagged_and_changes_nothing(clip_norm):
    local = Local(
        lambda _: regression(loss=lambda model, batch: (0 * model(batch[0])).sum().sqrt())
    )
    before, summed = local.snapshot(), local.compute()
    assert (summed["measures"][0]["loss"], summed["finite"]) == ("0.0", False)
    assert not local.step(1, summed, clip_norm=clip_norm)
    assert_same(local.snapshot(), before)


def test_a_gradient_that_its_next_pass_overwrites_is_copied(monkeypatch):
    reused = torch.zeros(3)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(context, bias):
            return bias.sum()

        @staticmethod
        def backward(context, _):
            return reused.fill_(flockstep.context().step).view(3)

    local = Local(
        lambda _: regression(loss=lambda model, _: Graphed.apply(model.bias)), tried=False
    )
    monkeypatch.setattr(local.replica.subtree.compiler, "lends_gradients", lambda: True)
    subtree(local, PAIR)
    assert local.replica.subtree.slots.take()[1].tolist() == [3.0] * 3


def test_a_lack_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as on_host:
        torch.empty(1 << 50)
    errors = [torch.OutOfMemoryError("tried to allocate"), on_host.value, RuntimeError("shape")]
    assert list(map(failure.is_out_of_memory, errors)) == [True, True, False]


def test_a_sum_and_a_mean_give_the_same_measure():
    def measure(**parts):
        loss = flockstep.Loss(count=4, **parts)
        return Local(lambda _: regression(loss=lambda *_: loss)).compute()["measures"][0]

    expected = {"loss": "2.0", "count": 4, "weight": "4.0", "metrics": {"accuracy": "3.0"}}
    assert measure(sum=torch.tensor(2.0), metrics={"accuracy": 3}) == expected
    assert measure(mean=torch.tensor(0.5), metrics={"accuracy": 0.75}) == expected


@pytest.mark.parametrize("mode", ["warn", "off"])
def test_a_nondeterministic_kernel_marks_the_outcome(mode, recwarn):
    def loss(model, batch):
        return model(batch[0].put_(torch.tensor([0]), torch.ones(1))).sum()

    local = Local(lambda _: regression(loss=loss), deterministic=mode)
    assert local.compute()["reproducible"] is False
    with pytest.raises(RuntimeError, match="deterministic"):
        Local(lambda _: regression(loss=loss), deterministic="strict").compute()

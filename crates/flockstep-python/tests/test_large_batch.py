"""A step equals one large batch: in its loss, its buffers, its hooks and its sparse rows."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, multi_margin_loss
from torch.utils.data import TensorDataset

import flockstep
from plain import CUT, SAMPLES, assert_as_plain, by_plain_loop, net, parts, replica, trained

WEIGHTS = torch.tensor([0.2, 1.0, 7.0])
WHOLE = [tuple(range(SAMPLES))]


def masked(model, batch):
    kept = (batch[1] > 0).float()
    return (cross_entropy(model(batch[0]), batch[1], reduction="none") * kept).sum() / kept.sum()


def decayed(model, batch):
    loss = cross_entropy(model(batch[0]), batch[1], weight=WEIGHTS)
    return 2 * loss + 0.1 * model[0].weight.square().mean()


LOSSES = {
    "class weights": lambda m, b: cross_entropy(m(b[0]), b[1], weight=WEIGHTS),
    "ignored, in one micro-batch wholly": lambda m, b: cross_entropy(m(b[0]), b[1], ignore_index=0),
    "smoothed": lambda m, b: cross_entropy(m(b[0]), b[1], WEIGHTS, label_smoothing=0.2),
    "pixels": lambda m, b: cross_entropy(m(b[0])[..., None, None], b[1][:, None, None], WEIGHTS),
    "selected": lambda m, b: mse_loss(m(b[0])[b[0][:, :3] > 0], b[0][:, :3][b[0][:, :3] > 0]),
    "masked by hand": masked,
    "with a regulariser": decayed,
    "masked, with a regulariser": lambda m, b: masked(m, b) + m[0].weight.square().mean(),
    "averaged again": lambda m, b: cross_entropy(m(b[0]), b[1], WEIGHTS).mean().nan_to_num(),
    "stacked": lambda m, b: torch.stack([decayed(m, b), decayed(m, (-b[0], b[1]))]).sum() / 2,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_bare_mean_is_weighted_by_its_own_divisor(name):
    assert_as_plain(lambda: {"loss": LOSSES[name]})


def test_evaluation_is_weighted_likewise():
    def make():
        return {"loss": LOSSES["class weights"], "validation": parts(dict)["train"]}

    local = replica(make)
    sums = [local.replica.evaluate(0, 0, list(samples)) for samples in CUT]
    loss, weight = (sum(float(part[key]) for part in sums) for key in ("loss", "weight"))
    whole = LOSSES["class weights"](local.model, local.built.workload.validation.tensors)
    assert loss / weight == pytest.approx(whole.item())


def test_terms_that_call_for_different_weights_are_refused_unless_a_step_is_whole():
    def make():
        first, second = LOSSES["class weights"], parts(dict)["loss"]
        return {"loss": lambda model, batch: first(model, batch) + second(model, batch)}

    with pytest.raises(flockstep.UsageError, match="not in proportion"):
        trained(make)
    assert_as_plain(make, WHOLE, micro_batches=1)


class Tracked(nn.Module):
    def __init__(self, start, update):
        super().__init__()
        self.register_buffer("value", start)
        self.update = update

    def forward(self, x):
        self.value.copy_(self.update(self.value, x.detach()))
        return x


BUFFERS = {
    "rows": (torch.tensor(0), lambda old, x: old + len(x)),
    "rare": (torch.tensor(0), lambda old, x: old + (x[:, 0] > 0.6).sum()),
    "calls": (torch.tensor(0), lambda old, _: old + 1),
    "total": (torch.zeros(7), lambda old, x: old + x.sum(0)),
    "peak": (torch.zeros(7), lambda old, x: old.maximum(x.amax(0))),
    "least": (torch.full([7], torch.inf), lambda old, x: old.minimum(x.amin(0))),
    "seen": (torch.zeros(7, dtype=torch.bool), lambda old, x: old | (x > 0.5).any(0)),
    "centre": (torch.zeros(7), lambda old, x: 0.9 * old + 0.1 * x.mean(0)),
    "codebook": (torch.zeros(7), lambda old, x: 0.99 * old + 0.01 * (x > 0).sum(0)),
    "moving peak": (torch.zeros(7), lambda old, x: 0.5 * old + 0.5 * x.amax(0)),
    "mask": (torch.full([3], torch.finfo().min), lambda old, _: old),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_gets_the_value_of_one_large_batch(name):
    start, update = BUFFERS[name]
    assert_as_plain(lambda: {"model": net(Tracked(start.clone(), update))})


def test_a_variance_is_of_its_micro_batch_by_nature():
    tracked = Tracked(torch.ones(7), lambda old, x: 0.9 * old + 0.1 * x.var(0))
    local = replica(lambda: {"model": net(nn.Dropout(), nn.BatchNorm1d(7), tracked)})
    local.whole_step(1, CUT)
    assert local.built.backend.reproducible
    assert 0.9 < local.model[3].value.min() <= local.model[3].value.max() < 1.1


def queue(**more):
    keys = Tracked(torch.zeros(32, 7), lambda old, x: torch.cat([x, old])[:32])
    return {"model": net(keys)} | more


def test_a_queue_is_refused_unless_it_has_a_rule_or_a_step_is_whole():
    with pytest.raises(flockstep.UsageError, match=r"buffers=\{'1.value': RULE\}"):
        replica(queue)
    first = trained(lambda: queue(buffers={"*.value": "first"})).model[1].value
    assert first.any(1).sum() == 6 * len(CUT[0])
    assert_as_plain(queue, WHOLE, micro_batches=1)


def test_a_buffer_that_begins_to_change_later_is_watched():
    def make(change):
        def update(old, x):
            return old + change(x) if flockstep.context().step > 2 else old

        return {"model": net(Tracked(torch.zeros(()), update))}

    assert trained(lambda: make(lambda _: 1)).model[1].value == 4
    with pytest.raises(flockstep.UsageError, match=r"1\.value has begun to change with the data"):
        trained(lambda: make(torch.sum))


def test_quantisation_observes_the_whole_step():
    def make():
        model = nn.Sequential(torch.ao.quantization.QuantStub(), net())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
            return {"model": torch.ao.quantization.prepare_qat(model)}

    ours, plain = trained(make).model.state_dict(), by_plain_loop(make)
    inputs = [name for name in plain if name.startswith("0.")]
    assert any(name.endswith("max_val") for name in inputs)
    for name in inputs:
        torch.testing.assert_close(ours[name], plain[name], rtol=0.01, atol=1e-4)


def test_a_parameters_hook_sees_the_steps_gradient():
    def make():
        model = net()
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.03, 0.03))
        return {"model": model}

    assert_as_plain(make)


def test_a_hook_inside_the_model_sees_what_one_large_batch_gives_it():
    def loss(model, batch):
        logits = model(batch[0])
        logits.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return cross_entropy(logits, batch[1])

    assert_as_plain(lambda: {"loss": loss}, [tuple(range(7)), tuple(range(7, 14))])


def test_a_row_that_was_looked_up_is_stepped_even_with_no_gradient():
    def make():
        model, ids = nn.Embedding(30, 3, sparse=True), torch.arange(SAMPLES) % 9
        return {
            "model": model,
            "train": TensorDataset(ids, ids % 3),
            "optimizer": torch.optim.SparseAdam(model.parameters(), lr=0.4),
            "loss": lambda model, batch: multi_margin_loss(model(batch[0]), batch[1]),
        }

    assert_as_plain(make)

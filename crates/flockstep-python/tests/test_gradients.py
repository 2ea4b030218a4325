"""What a slot holds, wherever it lives."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flockstep
from flockstep._worker import failure
from local import SIZE, Local, regression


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


@pytest.mark.parametrize("shared", [True, False])
def test_a_sum_of_slots_is_autograds_gradient_of_the_summed_loss(shared):
    local = Local(lambda _: regression(model=Aliasing()))
    buffer = local.buffer()
    buffer.bytes.fill_(0xFF)
    assert local.compute(slot=0, home=buffer if shared else None)["touched"] == [0, 1, 2, 3]
    local.compute(slot=1)
    local.replica.slots.add(0, 1)
    local.replica.slots.export(0, buffer)

    plain, workload = Aliasing(), local.built.workload
    plain.load_state_dict(local.model.state_dict())
    (2 * SIZE * workload.loss(plain, workload.train[:SIZE])).backward()
    expected = [torch.zeros_like(p) if p.grad is None else p.grad for p in plain.parameters()]
    torch.testing.assert_close(buffer.entries(local.built.inventory.shapes), expected)


@pytest.mark.parametrize("cuts", [[0, 6], [0, 1, 5, 6]])
def test_a_slot_that_leaves_in_parts_has_the_bits_of_one_that_leaves_whole(cuts):
    local = Local(lambda _: regression(model=Aliasing()))
    whole, parts = local.buffer(), local.buffer()
    for buffer, slot in [(whole, 0), (parts, 1)]:
        buffer.bytes.fill_(0xFF)
        local.compute(slot=slot)
    local.replica.slots.export(0, whole)
    for first, end in itertools.pairwise(cuts):
        local.replica.slots.export_part(1, range(first, end), parts)
    assert torch.equal(parts.bytes, whole.bytes)


def test_an_update_reaches_another_device_as_the_layouts_entries():
    local = Local(lambda _: regression(model=Aliasing()))
    shapes = local.built.inventory.shapes
    entries = local.buffer().entries_on(torch.device("meta"), shapes)
    assert [(entry.shape, entry.is_meta) for entry in entries] == [(s, True) for s in shapes]


def test_running_out_of_memory_names_the_setting_to_change():
    text = failure.describe(torch.OutOfMemoryError("tried to allocate 2 GiB"))["error"]
    assert text.startswith("the device is out of memory: lower --micro-batch-size")
    assert "tried to allocate 2 GiB" in text


def test_a_sum_and_a_mean_give_the_same_measure():
    def measure(**parts):
        loss = flockstep.Loss(count=4, **parts)
        return Local(lambda _: regression(loss=lambda *_: loss)).compute()["measure"]

    expected = {"loss": "2.0", "count": 4, "metrics": {"accuracy": "3.0"}}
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

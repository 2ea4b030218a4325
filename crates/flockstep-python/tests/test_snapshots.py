"""What a checkpoint is made of, in one replica."""

import os
import random
import socket
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from flockstep._worker import copier, memory
from flockstep._worker.channel import Channel
from flockstep._worker.checksum import Checksum
from flockstep._worker.server import Server
from local import Local, build, regression


class Mixed(nn.Sequential):
    """It has tied, frozen and renamed parameters, buffers, and extra state."""

    def __init__(self):
        layers = [nn.Linear(3, 3) for _ in range(5)]
        layers[1].weight = layers[0].weight
        layers[2].requires_grad_(False)
        layers[3].requires_grad_(False)
        layers[4] = checkpoint_wrapper(layers[4])
        super().__init__(*layers, layers[2], nn.BatchNorm1d(3))
        self.updates = 0

    def get_extra_state(self):
        return torch.tensor(self.updates)

    def set_extra_state(self, state):
        self.updates = int(state)


def mixed(_):
    def after_step(model, step):
        model.updates = step
        model[3].weight.mul_(0.9)

    model = Mixed()
    return regression(model=model, state={"teacher": model[3]}, after_step=after_step)


def test_the_first_constants_and_any_later_snapshot_make_the_whole_model():
    local = Local(mixed)
    constants = local.replica.state.constants()
    assert set(constants.model) == {"2.weight", "2.bias"}
    frozen = {name: tensor.clone() for name, tensor in constants.model.items()}
    whole = local.train([1, 2]).snapshot().model | frozen
    whole |= {alias: whole[name] for alias, name in constants.values.items()}
    torch.testing.assert_close(whole, dict(local.model.state_dict()), atol=0, rtol=0)


def test_a_copy_is_of_its_own_step_while_forward_passes_change_the_buffers(monkeypatch):
    local, go, write = Local(mixed).train([1]), threading.Event(), copier._write

    def held_back(*arguments):
        assert threading.current_thread() is threading.main_thread() or go.wait(60)
        write(*arguments)

    monkeypatch.setattr(copier, "_write", held_back)
    live, expected = local.replica.state.snapshot(), local.snapshot()
    tensors = live.model | live.state
    offsets, total = memory.place(list(tensors.values()))
    file, (ours, theirs) = memory.new_file("test"), map(Channel, socket.socketpair())
    os.ftruncate(file, total)
    ours.send({}, file)
    copy = copier.Copier()
    copy.start(
        list(zip(tensors.values(), offsets, strict=True)), local.replica.state.steady(), theirs
    )
    local.model(torch.randn(4, 3))
    assert not ours.ready()
    go.set()
    copy.wait()

    assert ours.receive()[0].keys() == {"done"}
    data = memory.map_file(file)
    places = zip(tensors.items(), offsets, strict=True)
    copied = {name: memory.view(data, offset, t.dtype, t.shape) for (name, t), offset in places}
    torch.testing.assert_close(copied, expected.model | expected.state, atol=0, rtol=0)


@pytest.mark.parametrize("length", [1, 3, 4084, 50_001])
def test_the_checksum_shows_a_bit_anywhere_and_not_the_layout(length):
    def checksum(*tensors):
        total = Checksum()
        numbered = list(enumerate([torch.tensor(True), torch.empty(0), *tensors]))
        for number, tensor in random.sample(numbered, len(numbered)):
            total.add(number, tensor)
        return total.text()

    spread = torch.randn(2 * length + 1).bfloat16()
    values, other = spread[1::2], spread[1:]
    expected = checksum(values, other)
    assert checksum(values.contiguous(), other.clone()) == expected
    for place in (0, length // 2, length - 1):
        changed = values.clone()
        changed.view(torch.int16)[place] ^= 1
        assert checksum(changed, other) != expected
    pair, flipped = torch.ones(2), torch.tensor([1.0, -1.0])
    assert checksum(pair, pair) != checksum(flipped, flipped)


@pytest.mark.parametrize("uses_model", [False, True])
def test_the_process_of_on_event_keeps_the_model_only_if_that_uses_it(uses_model):
    def workload(_):
        model = nn.Linear(3, 3)
        return regression(model=model, on_event=(lambda _: model) if uses_model else print)

    server = Server(None)
    server._built = build(workload)
    server.describe("state")
    weight = weakref.ref(server._built.workload.model.weight.untyped_storage())
    server.observe("events.jsonl", 0)
    assert (weight() is not None) == uses_model


def test_the_checksum_makes_no_copy_of_a_tensor_of_odd_length():
    values = torch.ones(1_000_001)
    with torch.profiler.profile(profile_memory=True) as profile:
        Checksum().add(0, values)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < values.nbytes / 100

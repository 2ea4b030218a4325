"""How batches are made, and how they cross from a loader."""

import os
import random
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import flockstep
from flockstep._worker import failure, nested
from flockstep._worker.feed.feeder import Fed
from flockstep._worker.feed.loader import Loader
from flockstep._worker.feed.source import Order
from lagging import Lagging
from local import SIZE, Local, build, regression, source_of

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Record:
    values: object


def awkward(index, seed):
    if index == 9:
        raise KeyError("no batch 9")
    images = torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)
    return UserDict(
        pair=Pair(images, torch.rand(9, 9)[1:, ::2].T),
        record=Record([torch.rand(40)[3:7], torch.empty(0, 2), torch.tensor(True)]),
        plain=(index, seed, "text", random.random(), np.random.rand(2)),
    )


def order(index):
    return Order(step=1, epoch=0, seed=2**40 + index, samples=(SIZE * index,))


@pytest.fixture
def source():
    return source_of(flockstep.data.Batches(awkward, identity="awkward"))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_the_same_whoever_loads_it_and_whatever_was_guessed(source, workers):
    loader, choices = Loader(source, workers), random.Random(0)
    try:
        for index in [0, 1, 2, 2, 7, 3, 0]:
            guesses = [order(guess) for guess in choices.sample(range(10), 4)]
            found, expected = loader.get(order(index), guesses)[0], source.load(order(index))[0]
            loader.load_ahead()
            assert repr(found) == repr(expected)
            assert found["plain"][:2] == (index, index)
            for ours, theirs in zip(nested.leaves(found), nested.leaves(expected), strict=True):
                if isinstance(ours, torch.Tensor) and ours.numel():
                    assert (ours.stride(), ours.data_ptr() % 64) == (theirs.stride(), 0)
                    assert torch.equal(ours, theirs)
        with pytest.raises((KeyError, failure.RemoteError), match="no batch 9"):
            loader.get(order(9), [])
    finally:
        loader.close()


def test_a_guess_is_loaded_before_it_is_asked_for():
    loaded = []
    batches = flockstep.data.Batches(lambda index, _: loaded.append(index), identity="none")
    loader = Loader(source_of(batches), 0)
    loader.get(order(0), [order(1)])
    loader.load_ahead()
    assert loaded == [0, 1]
    loader.get(order(1), [])
    assert loaded == [0, 1]


def test_a_loader_that_dies_between_requests_is_named_by_the_next():
    batches = flockstep.data.Batches(lambda index, _: index and os._exit(3), identity="none")
    loader = Loader(source_of(batches), 1)
    loader.get(order(0), [order(1)])
    assert loader._processes[0].channel.ready(60)
    loader.load_ahead()
    with pytest.raises(failure.RemoteError, match=r"loader process \d+ ended with exit status 3"):
        loader.get(order(2), [])


def test_every_tensor_of_a_nested_batch_moves_to_the_device(source):
    loaded = source.load(order(0))
    device = Lagging(torch.device("meta"))
    moved = Fed.of(loaded, device).batch
    tensors = [leaf for leaf in nested.leaves(moved) if isinstance(leaf, torch.Tensor)]
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 5
    assert (type(moved), type(moved["pair"])) == (UserDict, Pair)
    assert loaded.batch["pair"].left.is_cpu


def identity(data):
    return build(lambda _: regression(train=data)).describe()["train"]["identity"]


def test_changed_data_has_another_identity():
    assert identity(["a", "b"]) == identity(["a", "b"]) != identity(["a", "c"])
    assert identity([np.ones(3)]) != identity([np.zeros(3)])


def test_data_with_a_generator_of_its_own_is_not_reproducible():
    class Unseeded(list):
        def __getitem__(self, index):
            return torch.randn(2, 3, generator=generator).unbind()

    generator = torch.Generator()
    with pytest.warns(UserWarning, match="not reproducible"):
        local = Local(lambda _: regression(train=Unseeded(range(9))))
    assert local.compute()["reproducible"] is False


def test_total_steps_follows_drop_last():
    told = []

    def workload(config):
        told.append(config.run.total_steps(list(range(9))))
        return regression(drop_last=True)

    build(workload)
    assert told[-1] == 2


def test_total_steps_may_be_asked_for_in_the_middle_of_a_step():
    runs = []
    build(lambda config: runs.append(config.run) or regression(drop_last=True))
    assert runs[-1].total_steps(range(9)) == 2
    with pytest.raises(flockstep.UsageError, match="call it in the workload's function"):
        runs[-1].total_steps(range(20))


def test_evaluation_has_its_own_collate():
    workload = regression(
        validation=[1.0, 2.0],
        eval_collate=lambda items: 10 * torch.tensor(items),
        eval_loss=lambda _, batch: batch.mean(),
    )
    assert Local(lambda _: workload).replica.evaluate(0, 0, [0, 1])["loss"] == "30.0"

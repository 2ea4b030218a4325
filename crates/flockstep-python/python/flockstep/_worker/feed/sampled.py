"""A `DataLoader` over a map-style dataset. Each of its batches is a micro-batch.

Every process runs a copy of the sampler, pass after pass, from generators that are seeded for each.
The run's epochs are as long as the first pass. Where later ones differ, an epoch's end falls within
a pass, so that no batch is lost.
"""

import copy
import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from flockstep._data.flows import Lane
from flockstep._data.pipeline import own_randomness, read, shard_plan
from flockstep._errors import UsageError
from flockstep._worker import identity
from flockstep._worker.feed.source import Collate, Collated, Order, Setting

_STATELESS = (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
_MOST_IN_A_PASS = 1 << 28


def collate_of(name: str, loader: Any, given: Collate | None) -> Collate:
    def refuse(what: str) -> UsageError:
        return UsageError(f"{name} is a DataLoader {what}")

    # A subclass may choose the `collate_fn`, as those for graphs do.
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise refuse("with an __iter__ of its own, which Flockstep would not call")
    if loader.worker_init_fn is not None:
        raise refuse("with a worker_init_fn: leave it out, as each batch is seeded by itself")
    if any(getattr(one, "num_replicas", 1) > 1 for one in _samplers(loader)):
        raise refuse("whose sampler is for one of several replicas: give it all of the data")
    if given is not None:
        raise refuse("and has its own collate_fn: leave out collate=")
    if loader.batch_sampler is None:
        return lambda samples: loader.collate_fn(*samples)
    collate: Collate = loader.collate_fn
    return collate


class _Pass:
    def __init__(self, first: int, batches: Iterable[Any]) -> None:
        self.first, self.indices, self.starts = first, array("q"), array("q", [0])
        for batch in batches:
            try:
                self.indices.extend(batch)
            except TypeError:
                raise UsageError(f"a sampler must give whole numbers, not {batch!r:.80}") from None
            if len(self.indices) > _MOST_IN_A_PASS:
                raise UsageError(f"the sampler gives over {_MOST_IN_A_PASS} samples in one epoch")
            if len(self.indices) > self.starts[-1]:
                self.starts.append(len(self.indices))
        self.end = first + len(self.starts) - 1

    def batch(self, number: int) -> list[int]:
        start, end = self.starts[number - self.first : number - self.first + 2]
        return self.indices[start:end].tolist()


class Sampled(Collated):
    def __init__(self, name: str, loader: Any, collate: Collate, setting: Setting) -> None:
        super().__init__(collate)
        self._name, self._loader, self._setting = name, loader, setting
        plan, sampler = shard_plan(loader.dataset), _samplers(loader)[-1]
        shards, window = (len(plan["sizes"]), plan["window"]) if plan else (0, 0)
        if shards > 2 * window and type(sampler) is not SequentialSampler:
            raise UsageError(
                f"{name} has a sampler over {shards} shards, and would fetch one for each sample. "
                "Give the pipeline itself, or flockstep.data.Mixed for weights"
            )
        kinds = [type(one) for one in _samplers(loader)]
        is_plain = all(kind is BatchSampler or kind in _STATELESS for kind in kinds)
        self._can_jump = is_plain and getattr(sampler, "generator", None) is None
        self._passes: list[_Pass] = []
        self._restart()
        self._in_an_epoch = self._passes[0].end
        self.length = self._in_an_epoch * setting.batch_size

    def identity(self, edition: int) -> str | None:
        data = self._loader.dataset
        content = identity.of_dataset(data, len(data) if hasattr(data, "__len__") else 0, edition)
        first = self._pass_of(0)
        order = hashlib.sha256(first.indices.tobytes() + first.starts.tobytes()).hexdigest()[:8]
        return content and f"{content} in the order {order}"

    def _samples(self, order: Order) -> list[Any]:
        number = order.samples[0] // self._setting.batch_size
        number += order.epoch * self._in_an_epoch if self._setting.trains else 0
        indices, data = self._pass_of(number).batch(number), self._loader.dataset
        return [data[indices[0]]] if self._loader.batch_sampler is None else read(data, indices)

    def _pass_of(self, number: int) -> _Pass:
        if number < self._passes[0].first:
            self._restart()
        if self._can_jump and number >= self._passes[-1].end + self._in_an_epoch:
            self._turn = number // self._in_an_epoch
            self._passes = [self._next(self._turn * self._in_an_epoch)]
        while number >= (last := self._passes[-1]).end:
            self._passes = [last, self._next(last.end)]
        return next(one for one in self._passes if number < one.end)

    def _restart(self) -> None:
        data, self._turn = self._loader.dataset, 0
        with own_randomness(0):
            self._own = copy.deepcopy(_samplers(self._loader), {id(data): data})
        self._passes = [self._next(0)]

    def _next(self, first: int) -> _Pass:
        with own_randomness(Lane(self._setting.seed, turn=self._turn).key("sampler")):
            for sampler in (one for one in self._own if hasattr(one, "set_epoch")):
                sampler.set_epoch(self._turn)
            is_batched = self._loader.batch_sampler is not None
            found = _Pass(first, self._own[0] if is_batched else ([one] for one in self._own[0]))
        if found.end == first:
            raise UsageError(f"the sampler of {self._name} gives no batch in epoch {self._turn}")
        self._turn += 1
        return found


def _samplers(loader: Any) -> list[Any]:
    """The one that the loader iterates over, and then those that it draws from."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(chain[-1], "sampler", None)) is not None and inner not in chain:
        chain.append(inner)
    return chain

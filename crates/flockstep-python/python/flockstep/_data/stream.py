"""A user's stream, as a flow. A mark is a shard's place in its lane, a block, and a state."""

import copy
import random
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count, islice
from typing import Any

import torch

from flockstep._data import hugging_face
from flockstep._data.client import DataError
from flockstep._data.flows import BLOCK, Blocks, Flow, Lane
from flockstep._data.pipeline import own_randomness, whole
from flockstep._errors import UsageError
from flockstep._worker import codec, identity
from flockstep._worker.backend import seed_host

# The samples that are read to try a stream. They end within any batch that it may read at once.
_TRIED = 7
_SPLIT_IT = "or give flockstep.data.Stream(read, shards=N) a function that reads shard n of N"


class Stream(Flow):
    """Samples that can only be read in order, however many they are.

    `source` is an `IterableDataset` with `num_shards` and `shard(num_shards, index)`, or with
    `state_dict` and `load_state_dict`. With `shards`, it is a function that iterates over shard
    `n`. Samples are shuffled `block` at a time.
    """

    def __init__(
        self,
        source: Any,
        *,
        shards: int | None = None,
        identity: str | None = None,
        block: int = BLOCK,
    ) -> None:
        self._source, self._named, self._block = source, identity, whole("block", block, least=1)
        self._is_function = shards is not None
        if not (callable(source) if self._is_function else isinstance(source, Iterable)):
            raise UsageError(f"a {type(source).__name__} is not data: give a dataset, {_SPLIT_IT}")
        hugging_face.check(source)
        can_split = hasattr(source, "shard") and hugging_face.can_split(source)
        own = getattr(source, "num_shards", 1) if can_split else 1
        self._shards = whole("shards", own if shards is None else shards, least=1)

    def _identity(self) -> str:
        first, again = (self._some(0) for _ in range(2))
        if identity.exact(first) != identity.exact(again):
            raise UsageError(
                f"{self._name} gives other samples when it is read again, so a kill would lose "
                "some: draw from the global generators of random, numpy.random or torch"
            )
        if not self._keeps_state and self._shards == 1:
            raise UsageError(self._why_refused())
        seen = [*first, *self._some(self._shards - 1), *hugging_face.file_sizes(self._source)]
        content = self._named or identity.of_samples(seen)
        return f"{self._shards} shards of {content} by {self._block}"

    def _lanes(self, most: int) -> int:
        return min(most, self._shards)

    def _blocks(self, lane: Lane, mark: Any) -> Blocks:
        place, first, state = mark or (0, 0, None)
        shards = lane.mixed(range(self._shards))[lane.number :: lane.of]
        for at, shard in enumerate(shards[place:], place):
            # With no state, the shard is read again as it was the first time.
            start = 0 if state is None else first
            seed_host(lane.key(shard))
            own = self._open(shard, lane.turn, state)
            for number, (samples, after) in enumerate(self._read(own, lane, shard, start), start):
                if number >= first:
                    yield lane.mixed(samples, shard, number), (at, number, state)
                state = after
            first, state = 0, None

    def _read(self, own: Any, lane: Lane, shard: int, start: int) -> Blocks:
        """Each block, with the state after it."""
        samples, keeps_state = iter(own), self._keeps_state
        for number in count(start):
            seed_host(lane.key(shard, number))
            block: list[Any] = []
            try:
                block.extend(islice(samples, self._block))
            except Exception as error:
                place = f"shard {shard}, sample {number * self._block + len(block)}"
                raise DataError(f"{self._name}, {place}: {error!r}", usage=False) from error
            if block:
                yield block, _state(own) if keeps_state else None
            if len(block) < self._block:
                return

    def _open(self, shard: int, turn: int = 0, state: str | None = None) -> Any:
        if self._is_function:
            own = self._source(shard)
        elif self._shards > 1:
            own = self._source.shard(self._shards, shard)
        else:
            try:
                own = copy.deepcopy(self._source)
            except TypeError as error:
                raise UsageError(
                    f"{self._name} cannot be copied ({error}): give an IterableDataset that opens "
                    f"its files in __iter__, {_SPLIT_IT}"
                ) from None
        if hasattr(own, "set_epoch"):
            own.set_epoch(turn)
        if state is not None:
            own.load_state_dict(codec.loads(state))
        return own

    @cached_property
    def _keeps_state(self) -> bool:
        """Whether a copy that is given its state goes on as it does itself."""
        with own_randomness(0):
            own = self._open(0)
            if not (hasattr(own, "state_dict") and hasattr(own, "load_state_dict")):
                return False
            samples = iter(own)
            _next(samples)
            if not codec.can_store(own.state_dict()):
                return False
            # What it has drawn for the samples before, it must not draw again from other seeds.
            state, expected = _state(own), (_next(samples, 1), _draws())
            found = _next(iter(other := self._open(0, state=state)), 1), _draws()
        is_whole = len(expected[0]) == _TRIED
        if identity.exact(found) != identity.exact(expected):
            return False
        return _state(other) == _state(own) if is_whole else self._shards == 1

    def _some(self, shard: int) -> list[Any]:
        with own_randomness(0):
            return _next(iter(self._open(shard)))

    def _why_refused(self) -> str:
        if hasattr(self._source, "_ex_iterable"):
            fix = "Draw random numbers in a map that is not batched"
        elif hasattr(self._source, "state_dict"):
            fix = "Make its state_dict plain values that lead to the next sample, with any buffer"
        else:
            fix = "Give it state_dict and load_state_dict"
        cause = f"{self._name} could only be resumed by reading it again from its start"
        return f"{cause}. {fix}; {_SPLIT_IT}"

    @property
    def _name(self) -> str:
        return f"the stream {getattr(self._source, '__name__', type(self._source).__name__)}"


def _next(samples: Iterator[Any], seed: int = 0) -> list[Any]:
    seed_host(seed)
    return list(islice(samples, _TRIED))


def _draws() -> list[float]:
    """Shows how far each global generator has been used."""
    numpy = sys.modules.get("numpy")
    return [
        random.random(),
        torch.rand(1, device="cpu").item(),
        numpy.random.rand() if numpy else 0,
    ]


def _state(own: Any) -> str:
    return codec.dumps(own.state_dict(), "the stream's state_dict")

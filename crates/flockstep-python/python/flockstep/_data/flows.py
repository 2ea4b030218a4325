"""Data that is read in order: streams, and documents that are packed or mixed.

One *pass* over a flow has each sample once. It is split into *lanes*, which are read a *block* at a
time. A block is a pure function of its place. Its *mark* is what it takes to read on from there.
"""

import hashlib
import math
import operator
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from flockstep._data.client import Client
from flockstep._data.pipeline import Pipeline, own_randomness, read, shard_plan, whole
from flockstep._errors import UsageError
from flockstep._worker import identity
from flockstep._worker.backend import seed_host

BLOCK = 256
# A lane of packed documents loses its last few tokens, so it should have many.
_LEAST_IN_A_LANE = 4 * BLOCK

Blocks = Iterator[tuple[list[Any], Any]]
"""Each with its own mark."""


@dataclass(frozen=True)
class Lane:
    seed: int = 0
    shuffle: bool = False
    turn: int = 0
    """The passes before this one."""
    number: int = 0
    of: int = 1

    def key(self, *place: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, self.turn, place)).encode(), digest_size=8)
        return int.from_bytes(digest.digest(), "little") >> 1

    def mixed(self, items: Iterable[Any], *place: object) -> list[Any]:
        if not self.shuffle:
            return list(items)
        # Of all that `random` has, only this is the same in every Python.
        draw = random.Random(self.key("order", *place)).random
        return sorted(items, key=lambda _: draw())


class Flow(ABC):
    @abstractmethod
    def _identity(self) -> str: ...

    @abstractmethod
    def _lanes(self, most: int) -> int: ...

    @abstractmethod
    def _blocks(self, lane: Lane, mark: Any) -> Blocks:
        """From the one that has `mark`, or with `None` from the first. It seeds the generators."""

    def __iter__(self) -> Iterator[Any]:
        """One pass, in the order in which it is stored."""
        blocks = self._blocks(Lane(), None)
        while True:
            with own_randomness(0):
                if (block := next(blocks, None)) is None:
                    return
            yield from block[0]


class ByIndex(Flow):
    """A map-style dataset, in the order that the runtime would give it. A mark is a number."""

    def __init__(self, data: Any) -> None:
        is_endless = isinstance(data, Pipeline) and data.length is None
        self._data, self._length = data, 1 << 62 if is_endless else len(data)
        self._orders: dict[tuple[int, bool, int], tuple[Client, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ByIndex, (self._data,)

    def _identity(self) -> str:
        return f"{self._length} of {identity.of_dataset(self._data, self._length, edition=2)}"

    def _lanes(self, most: int) -> int:
        return max(1, min(most, self._length // _LEAST_IN_A_LANE))

    def _blocks(self, lane: Lane, mark: Any) -> Blocks:
        data, key = self._data, (lane.seed, lane.shuffle, lane.of)
        if key not in self._orders:
            client = Client()
            shuffle = lane.shuffle and (not isinstance(data, Pipeline) or data.shuffle)
            order = {"len": self._length, "shuffle": shuffle, "shards": shard_plan(data)}
            handle, _ = client.ask("order", **order, seed=lane.seed, lanes=lane.of, block=BLOCK)
            self._orders[key] = client, handle
        client, handle = self._orders[key]
        for number in count(mark or 0):
            place = {"epoch": lane.turn, "lane": lane.number, "number": number}
            (indices, nearby), _ = client.ask("block", handle=handle, **place)
            if not indices:
                return
            if isinstance(data, Pipeline):
                data._announce(number, lane.number, indices, nearby)
            seed_host(lane.key(lane.number, number))
            yield read(data, indices), number


class Packed(Flow):
    """Sequences of `length` token ids, as `int64` tensors, cut from `documents` laid end to end.

    A document is a list or a tensor of ids, or a dict with `input_ids`, unless `tokenize` makes one
    of those of it. `separator` follows each. With `overlap=1`, every token is a next-token target.
    """

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        tokenize: Callable[[Any], Any] | None = None,
        separator: int | None = None,
        overlap: int = 0,
    ) -> None:
        if isinstance(documents, Mixed):
            raise UsageError("pack each source, and mix those, so that the weights count tokens")
        self._documents, self._tokenize = as_flow(documents), tokenize or (lambda ids: ids)
        self._overlap = whole("overlap", overlap, least=0)
        self._length = whole("length", length, least=self._overlap + 1)
        self._separator = [] if separator is None else [whole("separator", separator, least=0)]

    def _identity(self) -> str:
        first, _ = next(self._documents._blocks(Lane(), None), ([], None))
        tokens = hashlib.sha256(repr(list(map(self._ids, first[:8]))).encode()).hexdigest()[:8]
        return f"{self._documents._identity()} as {tokens} in {self._length}-{self._overlap}"

    def _lanes(self, most: int) -> int:
        return self._documents._lanes(most)

    def _blocks(self, lane: Lane, mark: Any) -> Blocks:
        first, inner, left = mark or (0, None, [])
        stride = self._length - self._overlap
        for number, (documents, own) in enumerate(self._documents._blocks(lane, inner), first):
            tokens = list(left)
            for document in documents:
                tokens += self._ids(document)
            starts = range(0, len(tokens) - self._length + 1, stride)
            cut = [torch.tensor(tokens[at : at + self._length], dtype=torch.int64) for at in starts]
            yield lane.mixed(cut, "packed", lane.number, number), (number, own, left)
            left = tokens[len(starts) * stride :]

    def _ids(self, document: Any) -> list[int]:
        ids = self._tokenize(document)
        ids = ids.get("input_ids", ids) if isinstance(ids, Mapping) else ids
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, str | Mapping):
            with suppress(TypeError):
                return [*map(operator.index, ids), *self._separator]
        raise UsageError(
            f"Packed needs a list of token ids for each document, and has {ids!r:.80}: give "
            "tokenize= a function that makes one"
        )


class Mixed:
    """Samples of several `sources`, in the proportions of their `weights`, without end.

    A source starts its next pass when it has given each of its samples once.
    """

    def __init__(self, sources: Sequence[Any], weights: Sequence[float]) -> None:
        if not sources or len(sources) != len(weights):
            raise UsageError(f"Mixed has {len(sources)} sources and {len(weights)} weights")
        if not all(isinstance(w, int | float) and 0 <= w < math.inf for w in weights) or not any(
            weights
        ):
            raise UsageError(f"Mixed has the weights {weights}: give numbers from 0, not all 0")
        if any(isinstance(source, Mixed) for source in sources):
            raise UsageError("Mixed cannot hold a Mixed: give one all of the sources")
        self.sources = [
            as_flow(one) for one, weight in zip(sources, weights, strict=True) if weight
        ]
        self.weights = [weight for weight in weights if weight]


def is_indexed(data: Any) -> bool:
    # A streamed dataset of Hugging Face's has `__getitem__` for its columns.
    return hasattr(data, "__getitem__") and not isinstance(data, torch.utils.data.IterableDataset)


def as_flow(data: Any) -> Flow:
    from flockstep._data.stream import Stream

    if isinstance(data, Flow):
        return data
    return ByIndex(data) if is_indexed(data) else Stream(data)

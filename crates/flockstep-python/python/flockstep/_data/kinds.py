"""The pipelines whose samples come from the user's own code."""

import hashlib
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch

from flockstep._data.client import DataError
from flockstep._data.pipeline import Pipeline, own_randomness, read, whole
from flockstep._errors import UsageError


class Indexed(Pipeline):
    """A map-style `dataset`, with an `identity` that must change when its samples do."""

    _KIND = "indexed"

    def __init__(self, dataset: Any, *, identity: str, shuffle: bool = True) -> None:
        iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if iterable or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UsageError(f"Indexed takes a map-style dataset, not a {type(dataset).__name__}")
        super().__init__(identity, len(dataset), shuffle=shuffle)
        self._dataset = dataset

    def _read(self, indices: list[int]) -> list[Any]:
        return list(read(self._dataset, indices))


class Generated(Pipeline):
    """Samples that `make(index, seed)` generates: `length` of them, or without end.

    `recipe` must change when they do. A seed has 63 bits, and depends on the recipe and the index
    alone, so a sample that draws only from its seed is the same in every epoch.
    """

    _KIND = "generated"

    def __init__(
        self,
        make: Callable[[int, int], Any],
        *,
        recipe: str,
        length: int | None = None,
        shuffle: bool = True,
    ) -> None:
        super().__init__(recipe, length, shuffle=shuffle)
        self._make = make

    def _read(self, indices: list[int]) -> list[Any]:
        return [self._make(index, _seed(self.identity, index)) for index in indices]


class MicroEpoch(Pipeline):
    """Shards of your own, such as a database's partitions or Parquet row groups.

    `plan` has the number of samples in each, and `payload(n)` loads the `n`th. `identity` must
    change when their content does. Each process that loads keeps up to two windows of payloads,
    so `transform` must not change a sample in place.
    """

    _KIND = "micro-epoch"

    def __init__(
        self,
        payload: Callable[[int], Sequence[Any]],
        *,
        plan: Iterable[int],
        identity: str,
        transform: Callable[[Any], Any] | None = None,
        window: int = 16,
        shuffle: bool = True,
    ) -> None:
        sizes = [whole("a size in the plan", size, least=0) for size in plan]
        super().__init__(identity, sum(sizes), shuffle=shuffle, shards=sizes, window=window)
        self._payload, self._transform = payload, transform
        self._starts = [0, *accumulate(sizes)]
        self._held: OrderedDict[int, Sequence[Any]] = OrderedDict()

    def _read(self, indices: list[int]) -> list[Any]:
        found = {}
        for index in sorted(indices):
            shard = bisect_right(self._starts, index) - 1
            found[index] = self._load(shard)[index - self._starts[shard]]
        samples = [found[index] for index in indices]
        return list(map(self._transform, samples)) if self._transform else samples

    def _load(self, shard: int) -> Sequence[Any]:
        if shard not in self._held:
            if len(self._held) >= 2 * self.window:
                self._held.popitem(last=False)
            with own_randomness(_seed(self.identity, shard)):
                payload = self._payload(shard)
            if len(payload) != (planned := self._starts[shard + 1] - self._starts[shard]):
                raise DataError(
                    f"shard {shard} has {len(payload)} samples, but the plan gives it {planned}"
                )
            self._held[shard] = payload
        self._held.move_to_end(shard)
        return self._held[shard]


def _seed(identity: str, number: int) -> int:
    digest = hashlib.blake2b(f"{number} {identity}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1

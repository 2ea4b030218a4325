"""One split of the data, and how a batch of it is made.

Invariant: a batch is a pure function of its `Order`, down to its strides and alignment, in any
process and with any number of threads.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from flockstep import _context, _hot
from flockstep._batches import Batches
from flockstep._errors import UsageError
from flockstep._worker import codec, identity, nested
from flockstep._worker.backend import seed_host
from flockstep._worker.channel import Message
from flockstep._worker.memory import ALIGNMENT

_FINGERPRINTED = 8


@dataclass(frozen=True)
class Order:
    """One batch that the runtime asks for."""

    step: int
    epoch: int
    seed: int
    samples: tuple[int, ...]
    index: int = 0
    """Its place in its step."""

    @classmethod
    def of(cls, message: Message) -> "Order":
        return cls(**message | {"samples": tuple(message["samples"])})

    def context(self) -> AbstractContextManager[None]:
        return _context.at(self.step, self.epoch, self.index)


class Source:
    def __init__(
        self, name: str, data: Any, collate: Callable[[list[Any]], Any] | None, batch_size: int
    ) -> None:
        if isinstance(data, DataLoader):
            raise UsageError(f"{name} is a DataLoader: pass its dataset, and collate= if need be")
        if isinstance(data, IterableDataset) or not (
            isinstance(data, Batches) or hasattr(data, "__getitem__")
        ):
            raise UsageError(
                f"{name} is a {type(data).__name__}, which cannot give a batch again or out of "
                "order: use a map-style dataset, or flockstep.data.Batches(fn, identity=...) "
                "where fn(index, seed) returns a micro-batch"
            )
        self._data, self._collate, self._batch_size = data, collate or default_collate, batch_size
        self.length: int | None
        """The samples in an epoch. To the runtime, one of `Batches` is a micro-batch of samples."""
        if isinstance(data, Batches):
            self.length = data.length and data.length * batch_size
        elif hasattr(data, "identity") and getattr(data, "length", 0) is None:
            self.length = None
        elif hasattr(data, "__len__"):
            self.length = len(data)
        else:
            raise UsageError(f"{name} is a {type(data).__name__}, which has no __len__")

    def describe(self) -> Message:
        """The order in which the runtime should visit the samples."""
        data = self._data
        # Only a dataset that declares an identity is taken to mean these names as Flockstep does.
        declared = data if isinstance(getattr(data, "identity", None), str) else None
        shards = getattr(declared, "shards", None)
        return {
            "len": self.length,
            "shuffle": bool(getattr(declared, "shuffle", not isinstance(data, Batches))),
            "shards": shards and {"sizes": list(shards), "window": data.window},
        }

    def identity(self, edition: int) -> str | None:
        """What the data calls itself, or else a hash of it. `None` if that varies."""
        data = self._data
        if isinstance(declared := getattr(data, "identity", None), str):
            return declared
        if type(data) is TensorDataset:
            hasher = hashlib.sha256()
            for tensor in data.tensors:
                hasher.update(codec.raw(tensor))
            return hasher.hexdigest()[:16]
        # First, as reading a sample may fill a cache.
        contents = identity.Contents()
        contents.add(data if edition > 1 else ())
        samples = self._some_samples()
        if identity.exact(samples) != identity.exact(self._some_samples()):
            return None
        hasher = contents.hasher if edition > 1 else hashlib.sha256()
        for leaf in nested.leaves(samples):
            hasher.update(identity.essence(leaf, ordered=edition > 1))
        return hasher.hexdigest()[:16]

    def announce(self, order: Order) -> None:
        """Tells a pipeline which samples are likely to be read soon."""
        if hasattr(self._data, "identity") and hasattr(self._data, "prefetch"):
            self._data.prefetch(list(order.samples))

    def load(self, order: Order) -> Any:
        data = self._data
        with _loading(order):
            if isinstance(data, Batches):
                batch = data.fn(order.samples[0] // self._batch_size, order.seed & 0xFFFFFFFF)
            elif getattr(data, "__getitems__", None):
                batch = self._collate(data.__getitems__(list(order.samples)))
            else:
                batch = self._collate([data[index] for index in order.samples])
            return nested.transform(batch, _compact)

    def load_rows(self, order: Order, rows: Sequence[int]) -> Any:
        """A batch of some of the samples of `order`, in any order and number."""
        if not isinstance(self._data, Batches):
            return self.load(replace(order, samples=tuple(order.samples[row] for row in rows)))
        size = nested.rows(batch := self.load(order))
        if rows == range(len(order.samples)):
            return batch
        return nested.transform(
            batch,
            lambda x: x[list(rows)] if isinstance(x, Tensor) and x.shape[:1] == (size,) else x,
        )

    def count(self, order: Order, batch: Any) -> int:
        """The samples in `batch`."""
        rows = nested.rows(batch) if isinstance(self._data, Batches) else None
        return len(order.samples) if rows is None else rows

    def _some_samples(self) -> list[Any]:
        last, samples = (self.length or 0) - 1, []
        spread = {last * part // (_FINGERPRINTED - 1) for part in range(_FINGERPRINTED)}
        for index in sorted(spread) if last >= 0 else ():
            with _loading(Order(step=1, epoch=0, seed=index, samples=(index,))):
                samples.append(self._data[index])
        return samples


def validation_sets(validation: Any) -> Mapping[str, Any]:
    if validation is None:
        return {}
    return validation if isinstance(validation, Mapping) else {"validation": validation}


@contextmanager
def _loading(order: Order) -> Iterator[None]:
    threads = torch.get_num_threads()
    seed_host(order.seed)
    # Loader processes have one thread, and a parallel sum depends on their number.
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with order.context(), _hot.out_of_reach():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _compact(leaf: Any) -> Any:
    """A tensor as it is after crossing from a loader process: aligned, and with no gaps."""
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
        return leaf
    whole = leaf.is_contiguous() and leaf.untyped_storage().nbytes() == leaf.nbytes
    return leaf if whole and leaf.data_ptr() % ALIGNMENT == 0 else leaf.clone()

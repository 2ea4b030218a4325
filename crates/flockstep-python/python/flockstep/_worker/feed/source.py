"""One split of the data, and how a batch of it is made.

Invariant: a batch is a pure function of its `Order`, down to its strides and alignment, in any
process and with any number of threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flockstep import _context, _hot
from flockstep._batches import Batches
from flockstep._data.pipeline import Pipeline, read, shard_plan
from flockstep._errors import UsageError
from flockstep._worker import identity, nested
from flockstep._worker.backend import seed_host
from flockstep._worker.channel import Message
from flockstep._worker.memory import ALIGNMENT

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Order:
    """One batch that the runtime asks for."""

    step: int
    epoch: int
    seed: int
    samples: tuple[int, ...]
    index: int = 0
    """Its place in its step."""
    nearby: Sequence[int] = field(default=(), compare=False)
    reads: tuple[Any, ...] = ()
    """For a stream, they take the place of `samples`. Each has an anchor, from which to seek it."""
    anchors: Sequence[Any] = field(default=(), compare=False)

    @classmethod
    def of(cls, message: Message) -> "Order":
        return cls(**message | {"samples": tuple(message["samples"])})

    def context(self) -> AbstractContextManager[None]:
        return _context.at(self.step, self.epoch, self.index)


class Loaded(NamedTuple):
    batch: Any
    samples: int
    """There may be none where a stream ends."""
    note: Any = None
    """What every replica's source must hear of it."""


@dataclass(frozen=True)
class Setting:
    trains: bool
    batch_size: int
    micro_batches: int
    seed: int
    shuffle: bool
    is_synchronous: bool


class Source(ABC):
    length: int | None
    """The samples in an epoch. To the runtime, a whole batch is a micro-batch of samples."""
    has_lanes = False

    def describe(self) -> Message:
        """The order in which the runtime should visit the samples."""
        return {"len": self.length, "shuffle": False, "shards": None, "has_lanes": self.has_lanes}

    @abstractmethod
    def identity(self, edition: int) -> str | None:
        """What the data calls itself, or else a hash of it. `None` if that varies."""

    @abstractmethod
    def load(self, order: Order) -> Loaded: ...

    @abstractmethod
    def load_rows(self, order: Order, rows: Sequence[int]) -> Loaded:
        """A batch of some of the samples of `order`, in any order and number."""

    def announce(self, order: Order) -> None:  # noqa: B027
        """Tells a pipeline which samples are likely to be read soon."""

    # A stream has a position, which is part of the state.

    def placed(self, order: Order, *, is_due: bool = False) -> Order:
        """`order`, with its `reads`. Unless it `is_due`, they are a guess."""
        return order

    def commit(self, step: int, notes: Sequence[Any]) -> None:  # noqa: B027
        """Takes the notes of all of a step's batches."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any, step: int) -> None:  # noqa: B027
        """`state` may be that of other data."""


class Collated(Source):
    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def load(self, order: Order) -> Loaded:
        with loading(order):
            return self._collated(self._samples(order))

    def load_rows(self, order: Order, rows: Sequence[int]) -> Loaded:
        with loading(order):
            samples = self._samples(order)
            return self._collated([samples[row] for row in rows if row < len(samples)])

    @abstractmethod
    def _samples(self, order: Order) -> list[Any]: ...

    def _collated(self, samples: list[Any]) -> Loaded:
        batch = nested.transform(self._collate(samples), _compact) if samples else None
        return Loaded(batch, len(samples))


class ByIndex(Source):
    def __init__(self, name: str, data: Any, collate: Collate) -> None:
        self._data, self._collate = data, collate
        if hasattr(data, "identity") and getattr(data, "length", 0) is None:
            self.length = None
        elif hasattr(data, "__len__"):
            self.length = len(data)
        else:
            raise UsageError(f"{name} is a {type(data).__name__}, which has no __len__")

    def describe(self) -> Message:
        # Only a dataset that declares an identity is taken to mean these names as Flockstep does.
        declares = isinstance(getattr(self._data, "identity", None), str)
        shuffle = not declares or bool(getattr(self._data, "shuffle", True))
        return super().describe() | {"shuffle": shuffle, "shards": shard_plan(self._data)}

    def identity(self, edition: int) -> str | None:
        def sample(index: int) -> Any:
            with loading(Order(step=1, epoch=0, seed=index, samples=(index,))):
                return self._data[index]

        return identity.of_dataset(self._data, self.length or 0, edition, sample)

    def announce(self, order: Order) -> None:
        if isinstance(self._data, Pipeline):
            self._data._announce(order.step, order.index, order.samples, order.nearby)
        elif hasattr(self._data, "identity") and hasattr(self._data, "prefetch"):
            self._data.prefetch(list(order.samples))

    def load(self, order: Order) -> Loaded:
        with loading(order):
            batch = self._collate(read(self._data, list(order.samples)))
            return Loaded(nested.transform(batch, _compact), len(order.samples))

    def load_rows(self, order: Order, rows: Sequence[int]) -> Loaded:
        return self.load(replace(order, samples=tuple(order.samples[row] for row in rows)))


class Made(Source):
    def __init__(self, batches: Batches, setting: Setting) -> None:
        self._batches, self._size = batches, setting.batch_size
        self.length = batches.length and batches.length * self._size

    def identity(self, edition: int) -> str:
        return self._batches.identity

    def load(self, order: Order) -> Loaded:
        with loading(order):
            batch = self._batches.fn(order.samples[0] // self._size, order.seed & 0xFFFFFFFF)
            batch = nested.transform(batch, _compact)
        rows = nested.rows(batch)
        return Loaded(batch, len(order.samples) if rows is None else rows)

    def load_rows(self, order: Order, rows: Sequence[int]) -> Loaded:
        whole = self.load(order)
        if rows == range(len(order.samples)):
            return whole

        def pick(leaf: Any) -> Any:
            has_rows = isinstance(leaf, Tensor) and leaf.shape[:1] == (whole.samples,)
            return leaf[list(rows)] if has_rows else leaf

        return Loaded(nested.transform(whole.batch, pick), len(rows))


def validation_sets(validation: Any) -> Mapping[str, Any]:
    if validation is None:
        return {}
    return validation if isinstance(validation, Mapping) else {"validation": validation}


@contextmanager
def loading(order: Order | None) -> Iterator[None]:
    """Around the user's code that makes data. With no `order`, the caller seeds the generators."""
    threads = torch.get_num_threads()
    if order is not None:
        seed_host(order.seed)
    # Loader processes have one thread, and a parallel sum depends on their number.
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with order.context() if order else nullcontext(), _hot.out_of_reach():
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

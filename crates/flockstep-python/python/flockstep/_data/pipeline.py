"""What the four kinds of pipeline share."""

import operator
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, Literal

import torch

from flockstep._errors import UsageError

Kind = Literal["sharded", "indexed", "generated", "micro-epoch"]


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    """What a pipeline says of itself."""

    kind: Kind
    identity: str
    """A resume or a join with another identity is refused."""
    length: int | None
    """The samples in an epoch, or `None` if there is no end."""
    shards: int | None
    upstream: str | None


class Pipeline(ABC):
    """A map-style dataset with an identity. It knows nothing of workers or of order."""

    _KIND: ClassVar[Kind]
    upstream: str | None = None
    _runs: Sequence[int] | None = None

    def __init__(
        self,
        identity: str,
        length: int | None,
        *,
        shuffle: bool,
        shards: Sequence[int] | None = None,
        window: int = 1,
    ) -> None:
        if not isinstance(identity, str) or not identity:
            raise UsageError(f"{type(self).__name__} needs text to name its data, not {identity!r}")
        self.identity = identity
        self.length = None if length is None else whole("length", length, least=0)
        self.shuffle = shuffle and length is not None
        self.shards = shards
        """The samples in each shard."""
        self.window = whole("window", window, least=1)
        """The most shards whose samples are mixed."""

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor(
            kind=self._KIND,
            identity=self.identity,
            length=self.length,
            shards=None if self.shards is None else len(self.shards),
            upstream=self.upstream,
        )

    def __repr__(self) -> str:
        return f"<{self.descriptor}>"

    def __bool__(self) -> bool:
        return self.length != 0

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("an endless pipeline has no length")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, count() if self.length is None else range(self.length))

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples = range(2**64 if self.length is None else self.length)
        return self._read([samples[index] for index in indices])

    @abstractmethod
    def _read(self, indices: list[int]) -> list[Any]:
        """The samples at `indices`, which exist."""

    def _announce(  # noqa: B027
        self, step: int, index: int, samples: Sequence[int], nearby: Sequence[int]
    ) -> None:
        """A micro-batch that is likely to be read soon."""


def read(data: Any, indices: list[int]) -> Any:
    """The samples of a map-style dataset, as a `DataLoader` reads them."""
    if getattr(data, "__getitems__", None):
        return data.__getitems__(indices)
    return [data[index] for index in indices]


def shard_plan(data: Any) -> dict[str, Any] | None:
    """As `Plan` in `build.rs`."""
    if not isinstance(getattr(data, "identity", None), str) or not getattr(data, "shards", None):
        return None
    return {"sizes": list(data.shards), "window": data.window, "runs": getattr(data, "_runs", None)}


def whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} is {value!r}, but must be a whole number of at least {least}")
    return operator.index(value)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """For what is loaded with one batch or another, by the cluster, and must not affect it."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed & 0xFFFFFFFF)
        yield

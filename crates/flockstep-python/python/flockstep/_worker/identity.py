"""Hashes that tell whether two workers, or two launches, have the same data.

What a dataset holds in memory, and the files that it names, are hashed whole. What it computes is
known only from a few samples.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from flockstep import _context
from flockstep._data.pipeline import own_randomness
from flockstep._worker import codec, nested

VARIES = (
    "a training sample differs when it is read again with the same seed; draw from the global "
    "generators of random, numpy.random or torch"
)
# Every worker reads this much of a dataset's files before it joins. Of the rest it takes the sizes.
_FILE_BYTES = 4 << 30
_FINGERPRINTED = 8
_LONGEST_PATH, _MOST_SETTINGS = 1024, 32


def of_dataset(
    data: Any, length: int, edition: int, sample: Callable[[int], Any] | None = None
) -> str | None:
    """What it calls itself, or else a hash of it. `None` if a `sample` varies."""
    if isinstance(declared := getattr(data, "identity", None), str):
        return declared
    if type(data) is TensorDataset:
        hasher = hashlib.sha256()
        for tensor in data.tensors:
            hasher.update(codec.raw(tensor))
        return hasher.hexdigest()[:16]

    def seeded(index: int) -> Any:
        with own_randomness(index), _context.at(1, 0):
            return data[index]

    # First, as reading a sample may fill a cache.
    contents = Contents()
    contents.add(data if edition > 1 else ())
    spread = {(length - 1) * part // (_FINGERPRINTED - 1) for part in range(_FINGERPRINTED)}
    samples, again = (
        list(map(sample or seeded, sorted(spread) if length else ())) for _ in range(2)
    )
    if exact(samples) != exact(again):
        return None
    hasher = contents.hasher if edition > 1 else hashlib.sha256()
    for leaf in nested.leaves(samples):
        hasher.update(essence(leaf, ordered=edition > 1))
    return hasher.hexdigest()[:16]


def of_samples(samples: list[Any]) -> str:
    parts = (essence(leaf, ordered=True) for leaf in nested.leaves(samples))
    return hashlib.sha256(b",".join(parts)).hexdigest()[:16]


class Contents:
    def __init__(self) -> None:
        self.hasher = hashlib.sha256()
        self._seen: set[int] = set()
        self._unread = _FILE_BYTES

    def add(self, value: Any) -> None:
        if isinstance(value, str | os.PathLike):
            self._text(value)
        elif isinstance(value, bytes | int | float | None):
            self.hasher.update(f"{value!r},".encode())
        elif isinstance(value, Mapping):
            self._each(value.items())
        elif isinstance(value, list | tuple | range):
            self._each(value)
        elif isinstance(value, Tensor):
            self.hasher.update(_bytes(value))
        elif hasattr(value, "__array__"):
            array = value.__array__()
            if array.dtype.hasobject or array.dtype.kind in "UT":
                self.add(array.tolist())
            else:
                self.hasher.update(array.ravel().view("u1") if array.size else b"")
        elif (is_dataclass(value) or _is_dataset(value)) and id(value) not in self._seen:
            self._seen.add(id(value))
            self._attributes(value)

    def _each(self, values: Iterable[Any]) -> None:
        self.hasher.update(b"[")
        for value in values:
            self.add(value)
        self.hasher.update(b"]")

    def _attributes(self, holder: object) -> None:
        for value in getattr(holder, "__dict__", {}).values():
            if is_dataclass(holder) or _is_file(value) or not _may_be_setting(value):
                self.add(value)

    def _text(self, text: "str | os.PathLike[str]") -> None:
        if not _is_file(text):
            self.hasher.update(f"{text!r},".encode() if isinstance(text, str) else b"")
            return
        size = Path(text).stat().st_size
        self.hasher.update(f"{size},".encode())
        with Path(text).open("rb") as file:
            while self._unread > 0 and (block := file.read(1 << 20)):
                self._unread -= len(block)
                self.hasher.update(block)


def exact(batch: Any) -> bytes:
    """For comparisons within one process."""
    hasher = hashlib.sha256()
    for leaf in nested.leaves(batch):
        hasher.update(_bytes(leaf) if isinstance(leaf, Tensor) else essence(leaf, ordered=True))
    return hasher.digest()


def essence(leaf: Any, *, ordered: bool) -> bytes:
    """Of floats it keeps four digits, as another processor may round a transform differently.

    Unless it is `ordered`, it knows neither their signs nor their places, as in edition 1.
    """
    if hasattr(leaf, "__array__") and getattr(getattr(leaf, "dtype", None), "kind", "") == "f":
        leaf = torch.tensor(leaf.copy())
    if isinstance(leaf, Tensor):
        leaf = leaf.to_dense()
        if not leaf.is_floating_point():
            return bytes(codec.raw(leaf))
        values = leaf.double()
        if ordered:
            places = torch.arange(1, values.numel() + 1, dtype=torch.float64).view(values.shape)
            values = (values.abs() + values / 2) * (1 + places.mul(0.618034).frac())
        return f"{tuple(leaf.shape)} {values.abs().mean():.4g}".encode()
    if isinstance(leaf, str | bytes | int | float):
        return repr(leaf).encode()
    if hasattr(leaf, "tobytes") and not getattr(getattr(leaf, "dtype", None), "hasobject", False):
        return bytes(leaf.tobytes())
    return type(leaf).__name__.encode()


def _bytes(tensor: Tensor) -> bytes | memoryview:
    return codec.raw(tensor.to_dense()) if tensor.numel() and not tensor.is_nested else b""


def _is_dataset(value: object) -> bool:
    return hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")


def _may_be_setting(value: object) -> bool:
    """Such as a folder or a process's id, which may differ where the data does not."""
    if isinstance(value, str):
        return len(value) <= _LONGEST_PATH and "\n" not in value
    if isinstance(value, Mapping):
        has_text = any(isinstance(item, str) for item in value.values())
        return value is os.environ or (has_text and len(value) <= _MOST_SETTINGS)
    return isinstance(value, os.PathLike | int | float | None)


def _is_file(value: object) -> bool:
    if isinstance(value, str) and (len(value) > _LONGEST_PATH or "\n" in value):
        return False
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)

"""A batch on its way from a loader process, as one memory file that the receiver maps.

The file holds the tensors, then their description as JSON, then that description's length. It has
no name, so the size of `/dev/shm` does not matter.
"""

import json
import os
from collections import Counter, OrderedDict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._worker import codec, memory

_PLAIN = (dict, OrderedDict, Counter, list, tuple, torch.Size, set, frozenset)
_BASES: dict[str, Any] = {"ordered": OrderedDict, "dict": dict, "tuple": tuple, "list": list}


def pack(batch: Any) -> int:
    encoder = _Encoder()
    form = encoder.encode(batch, "batch")
    offsets, _ = memory.place(list(encoder.tensors.values()))
    with os.fdopen(memory.new_file("flockstep-batch"), "wb") as file:
        tensors = {}
        for (name, tensor), offset in zip(encoder.tensors.items(), offsets, strict=True):
            # Written in the order of its strides, so that it arrives with the same ones.
            axes = sorted(range(tensor.dim()), key=lambda axis, t=tensor: -t.stride(axis))  # type: ignore[misc]
            stored = tensor.permute(axes)
            file.write(bytes(offset - file.tell()))
            file.write(codec.raw(stored))
            tensors[name] = [offset, encoder.encode(tensor.dtype, name), list(stored.shape), axes]
        text = json.dumps([form, tensors]).encode()
        file.write(text + len(text).to_bytes(8, "little"))
        return os.dup(file.fileno())


def unpack(file: int) -> Any:
    data = memory.map_file(file)
    length = int.from_bytes(codec.raw(data[-8:]), "little")
    form, tensors = json.loads(bytes(codec.raw(data[-8 - length : -8])))

    def tensor(name: str) -> Tensor:
        offset, dtype, shape, axes = tensors[name]
        stored = memory.view(data, offset, decoder.decode(dtype), shape)
        return stored.permute([axes.index(axis) for axis in range(len(axes))])

    decoder = _Decoder(tensor)
    return decoder.decode(form)


class _Encoder(codec.Encoder):
    """Also takes objects that are no more than their attributes and items."""

    def tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout == torch.sparse_coo:
            parts = (tensor._indices(), tensor._values(), tensor.shape)
            return ["sparse", self.encode(parts, path), tensor.is_coalesced()]
        return super().tensor(tensor, path)

    def container(self, value: Any, path: str) -> Any:
        cls: Any = type(value)
        if cls in _PLAIN:
            return super().container(value, path)
        base = next((kind for kind, base in _BASES.items() if isinstance(value, base)), None)
        attributes = getattr(value, "__dict__", None)
        if attributes is None and hasattr(cls, "__slots__"):
            attributes = {name: getattr(value, name) for name in cls.__slots__}
        if attributes is None or (base is None and cls.__new__ is not object.__new__):
            raise UsageError(
                f"{path} is a {cls.__name__}, which cannot cross from a loader process: make "
                "tensors of it in collate, or use --loader-workers 0"
            )
        items = base and super().container(_BASES[base](value), path)
        name = [cls.__module__, cls.__qualname__]
        return ["object", name, base, items, self.encode(dict(attributes), path)]


class _Decoder(codec.Decoder):
    def decode(self, form: Any) -> Any:
        match form:
            case ["sparse", parts, coalesced]:
                return torch.sparse_coo_tensor(*self.decode(parts), is_coalesced=coalesced)
            case ["object", name, base, items, attributes]:
                cls, items = _find_class(*name), self.decode(items)
                if base == "tuple":
                    value = tuple.__new__(cls, items)
                else:
                    value = _BASES.get(base, object).__new__(cls)
                if base == "list":
                    list.extend(value, items)
                for key, item in items.items() if base in ("ordered", "dict") else ():
                    _BASES[base].__setitem__(value, key, item)
                for attribute, item in self.decode(attributes).items():
                    object.__setattr__(value, attribute, item)
                return value
        return super().decode(form)


@cache
def _find_class(module: str, name: str) -> Any:
    """A class that this process already has. It may be local to the workload's function."""
    pending: list[type] = [object]
    seen: set[int] = set()
    while pending:
        cls = pending.pop()
        if cls.__qualname__ == name and cls.__module__ == module:
            return cls
        fresh = [sub for sub in type.__subclasses__(cls) if id(sub) not in seen]
        seen.update(map(id, fresh))
        pending += fresh
    raise UsageError(
        f"a batch holds a {module}.{name}: import it at the top of the workload's file"
    )

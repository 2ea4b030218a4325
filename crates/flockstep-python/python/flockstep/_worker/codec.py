"""Nested values as JSON and named tensors. Decoding runs no code and imports nothing.

Strings, integers, booleans and `None` stand for themselves. Anything else is a list that starts
with its kind. Checkpoints hold this form, so it may grow but never change.
"""

import base64
import ctypes
import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError

DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint64: "u64",
    torch.uint32: "u32",
    torch.uint16: "u16",
    torch.uint8: "u8",
    torch.bool: "bool",
}
"""The types that the runtime knows, with its names for them."""
NAMED_DTYPES = {name: dtype for dtype, name in DTYPES.items()}

_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "list": list}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}


def raw(tensor: Tensor) -> memoryview:
    """The row-major bytes of `tensor`, with no copy if they are already on the host."""
    tensor = tensor.detach().cpu().resolve_conj().contiguous()
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array)


def absent(dtype: str, shape: Sequence[int]) -> Tensor:
    """Stands for a tensor that another worker holds."""
    return torch.empty(tuple(shape), dtype=NAMED_DTYPES[dtype], device="meta")


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, path: str) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, Tensor):
            return self.tensor(value.detach(), path)
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
            data = self._bytes(value.tobytes(), path)
            return ["array", value.dtype.str, value.shape, isinstance(value, numpy.generic), data]
        if type(value) is float:
            return ["float", repr(value)]
        if type(value) is bytes:
            return ["bytes", self._bytes(value, path)]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        return self.container(value, path)

    def tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise UsageError(f"{path} is a sparse or quantized tensor; make it dense")
        if tensor.dtype not in DTYPES:
            data = self.tensor(tensor.contiguous().flatten().view(torch.uint8), path)
            return ["bits", self.encode(tensor.dtype, path), list(tensor.shape), data]
        while path in self.tensors:
            path += "+"
        self.tensors[path] = tensor
        return ["tensor", path]

    def container(self, value: Any, path: str) -> Any:
        for kind, cls in _MAPPINGS.items():
            if isinstance(value, cls):
                items = [
                    [self.encode(key, path), self.encode(item, f"{path}.{key}")]
                    for key, item in value.items()
                ]
                return [kind, items]
        for kind, cls in _SEQUENCES.items():
            if isinstance(value, cls):
                return [kind, [self.encode(item, f"{path}.{i}") for i, item in enumerate(value)]]
        for kind, cls in _SETS.items():
            if isinstance(value, cls):
                return [kind, sorted((self.encode(item, path) for item in value), key=json.dumps)]
        if isinstance(value, deque):
            return ["deque", self.encode(list(value), path), value.maxlen]
        raise UsageError(
            f"{path} is a {type(value).__name__}, which cannot be stored: state may hold tensors, "
            "arrays, numbers, strings, and lists, tuples, sets and dicts of them"
        )

    def _bytes(self, data: bytes, path: str) -> Any:
        if not data:
            return self.tensor(torch.empty(0, dtype=torch.uint8), path)
        return self.tensor(torch.frombuffer(bytearray(data), dtype=torch.uint8), path)


class Decoder:
    def __init__(self, tensor: Callable[[str], Tensor]) -> None:
        self._tensor = tensor

    def decode(self, form: Any) -> Any:
        match form:
            case ["tensor", name]:
                return self._tensor(name)
            case ["bits", dtype, shape, data]:
                return self.decode(data).view(self.decode(dtype)).view(shape)
            case ["array", dtype, shape, scalar, data]:
                import numpy as np

                array = np.frombuffer(bytearray(raw(self.decode(data))), dtype).reshape(shape)
                return array[()] if scalar else array
            case ["float", text]:
                return float(text)
            case ["bytes", data]:
                return bytes(raw(self.decode(data)))
            case ["dtype", name] if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            case ["deque", items, limit]:
                return deque(self.decode(items), limit)
            case [kind, items] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({self.decode(k): self.decode(v) for k, v in items})
            case [kind, items] if kind in _SEQUENCES or kind in _SETS:
                return (_SEQUENCES | _SETS)[kind]([self.decode(item) for item in items])
            case list() | Mapping():
                raise UsageError(f"the state has a value of an unknown kind: {form!r:.80}")
        return form


def decode_plain(form: Any) -> Any:
    """A value that has no tensor in it, such as a setting."""
    none: dict[str, Tensor] = {}
    return Decoder(none.__getitem__).decode(form)


def can_store(value: Any) -> bool:
    try:
        Encoder().encode(value, "")
    except UsageError:
        return False
    return True


def dumps(value: Any, path: str) -> str:
    """A small value as one line of text, with its tensors."""
    encoder = Encoder()
    form = encoder.encode(value, path)
    tensors = {
        name: [DTYPES[t.dtype], t.shape, base64.b64encode(raw(t) if t.numel() else b"").decode()]
        for name, t in encoder.tensors.items()
    }
    return json.dumps([form, tensors], separators=(",", ":")) + "\n"


def loads(line: str) -> Any:
    """What `dumps` was given, with its tensors on the host."""
    form, tensors = json.loads(line)

    def tensor(name: str) -> Tensor:
        kind, shape, text = tensors[name]
        if not text:
            return torch.empty(shape, dtype=NAMED_DTYPES[kind])
        data = bytearray(base64.b64decode(text))
        return torch.frombuffer(data, dtype=NAMED_DTYPES[kind]).view(shape)

    return Decoder(tensor).decode(form)

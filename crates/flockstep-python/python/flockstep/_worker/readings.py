"""Small values on their way from the device. Asking for one brings all, with one wait."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from flockstep._worker import codec

Number = Callable[[], float]


class Readings:
    def __init__(self) -> None:
        self._pending: dict[torch.device, list[tuple[Tensor, bytearray]]] = {}

    def number(self, value: float | Tensor) -> Number:
        """The present value of a tensor with one element."""
        if not isinstance(value, Tensor):
            known = float(value)
            return lambda: known
        raw = self.raw(value.detach().to(torch.float64, copy=True))
        return lambda: struct.unpack("d", raw())[0]

    def raw(self, tensor: Tensor) -> Callable[[], bytes]:
        """The bytes of a tensor, which nothing may change until they are asked for."""
        flat, arrived = tensor.reshape(-1).view(torch.uint8), bytearray()
        self._pending.setdefault(tensor.device, []).append((flat, arrived))
        size = len(flat)

        def get() -> bytes:
            if len(arrived) < size:
                self._read()
            return bytes(arrived)

        return get

    def _read(self) -> None:
        while self._pending:
            _, values = self._pending.popitem()
            joined, start = codec.raw(torch.cat([flat for flat, _ in values])), 0
            for flat, arrived in values:
                arrived += joined[start : start + len(flat)]
                start += len(flat)

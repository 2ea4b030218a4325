"""Shows whether replicas differ, at the speed of their memory and on their own device.

A tensor's 64-bit words are laid out in rows, and each column is added up. Any change of one word
shows. Several hide each other only if they cancel exactly, in every column that has one.
"""

import hashlib

import torch
from torch import Tensor

from flockstep._worker import codec

# A prime, so that the rows of no usual matrix line up with these.
_COLUMNS = 1021


class Checksum:
    def __init__(self) -> None:
        self._sums: dict[torch.device, Tensor] = {}

    def add(self, number: int, tensor: Tensor) -> None:
        """The order of the calls and the devices do not matter. Each tensor's `number` does."""
        flat = tensor.resolve_conj().contiguous().as_strided([tensor.numel()], [1])
        data = flat.view(torch.uint8)
        if data.storage_offset() % 8 or len(data) % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        words = data.view(torch.int64) if len(data) else data.long()
        rest = len(words) % _COLUMNS
        sums = words[rest:].view(-1, _COLUMNS).sum(0) if len(words) > rest else _zeros(words.device)
        sums[:rest] += words[:rest]
        # Mixed, so that a change of one tensor does not cancel the same or the opposite in another.
        sums ^= (sums >> 32) & 0xFFFFFFFF
        sums *= (2 * number + 1) * 0x9E3779B97F4A7C15 % (1 << 63)
        self._sums.setdefault(tensor.device, _zeros(tensor.device)).add_(sums)

    def text(self) -> str:
        total = sum((sums.cpu() for sums in self._sums.values()), _zeros(torch.device("cpu")))
        return hashlib.sha256(codec.raw(total)).hexdigest()


def _zeros(device: torch.device) -> Tensor:
    return torch.zeros(_COLUMNS, dtype=torch.int64, device=device)

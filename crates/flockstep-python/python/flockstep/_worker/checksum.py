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
_ROW_BYTES = 8 * _COLUMNS


class Checksum:
    def __init__(self) -> None:
        self._sums: dict[torch.device, Tensor] = {}

    def add(self, number: int, tensor: Tensor) -> None:
        """The order of the calls and the devices do not matter. Each tensor's `number` does."""
        flat = tensor.resolve_conj().contiguous().as_strided([tensor.numel()], [1])
        data = flat.view(torch.uint8)
        rows, rest = data.tensor_split([len(data) - len(data) % _ROW_BYTES])
        # Only the last row is copied to fill it up, as a copy takes far longer than a sum.
        sums = torch.cat([rest, rest.new_zeros(_ROW_BYTES - len(rest))]).view(torch.int64)
        if len(rows):
            aligned = rows.clone() if rows.storage_offset() % 8 else rows
            sums += aligned.view(torch.int64).view(-1, _COLUMNS).sum(0)
        # Mixed, so that a change of one tensor does not cancel the same or the opposite in another.
        sums ^= (sums >> 32) & 0xFFFFFFFF
        sums *= (2 * number + 1) * 0x9E3779B97F4A7C15 % (1 << 63)
        self._sums.setdefault(tensor.device, _zeros(tensor.device)).add_(sums)

    def text(self) -> str:
        total = sum((sums.cpu() for sums in self._sums.values()), _zeros(torch.device("cpu")))
        return hashlib.sha256(codec.raw(total)).hexdigest()


def _zeros(device: torch.device) -> Tensor:
    return torch.zeros(_COLUMNS, dtype=torch.int64, device=device)

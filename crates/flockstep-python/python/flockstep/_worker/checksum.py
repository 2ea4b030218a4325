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

    def add(self, tensor: Tensor) -> None:
        flat = tensor.resolve_conj().contiguous().as_strided([tensor.numel()], [1])
        data = flat.view(torch.uint8)
        if data.storage_offset() % 8 or len(data) % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        words = data.view(torch.int64) if len(data) else data.long()
        if tensor.device not in self._sums:
            self._sums[tensor.device] = words.new_zeros(_COLUMNS)
        # The factor keeps the change of one tensor from hiding its opposite in another.
        sums, rest = self._sums[tensor.device].mul_(0x2545F4914F6CDD1D), len(words) % _COLUMNS
        sums[:rest] += words[:rest]
        if len(words) > rest:
            sums += words[rest:].view(-1, _COLUMNS).sum(0)

    def text(self) -> str:
        return hashlib.sha256(b"".join(map(codec.raw, self._sums.values()))).hexdigest()

"""Where each entry of the layout lies in a sum that is exchanged.

The parameters go from the last to the first, which is about the order in which a backward pass
ends them, and the buffers follow. Those whose size would leave the next unaligned come after
the others, so that an optimizer can use nearly all gradients where they lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from flockstep._worker import memory
from flockstep._worker.device import Cuda
from flockstep._worker.memory import Buffer

# A sum leaves in about this many buckets, of from 1 to 32 MiB unless one entry is larger.
_BUCKETS, _LEAST, MOST_BUCKET_BYTES = 32, 1 << 20, 32 << 20


@dataclass(frozen=True)
class Bucket:
    entries: list[int]
    end: int
    """The bytes in it and in those before it."""

    def fill(self, places: Sequence[Tensor], sums: Sequence[Tensor | None]) -> None:
        """Starts to copy the `sums` of its entries to their `places`."""
        for index, total in zip(self.entries, sums, strict=True):
            if total is None:
                # To add +0.0 would change a -0.0, which a worker that adds nothing keeps.
                places[index].fill_(-0.0)
            elif total is not places[index]:
                places[index].copy_(total, non_blocking=True)


class Packing:
    def __init__(self, shapes: Sequence[torch.Size], parameters: int) -> None:
        self._shapes, sizes = shapes, [4 * shape.numel() for shape in shapes]
        odd = [[size % it != 0 for it in (memory.ALIGNMENT, Cuda.alignment)] for size in sizes]
        order = sorted(range(parameters), key=lambda index: (odd[index], -index))
        least = min(max(sum(sizes) // _BUCKETS, _LEAST), MOST_BUCKET_BYTES)
        self.parameters_end = sum(sizes[:parameters])
        self._offsets = [0] * len(shapes)
        self._places: WeakKeyDictionary[Buffer, list[Tensor]] = WeakKeyDictionary()
        self.buckets: list[Bucket] = []
        """The last has all the buffers, whose values are known only after the backward pass."""
        entries, start, end = [], 0, 0
        for index in [*order, *range(parameters, len(shapes))]:
            self._offsets[index], end = end, end + sizes[index]
            entries.append(index)
            if index < parameters and end - start >= least:
                self.buckets.append(Bucket(entries, end))
                entries, start = [], end
        self.buckets.append(Bucket(entries, end))

    def places(self, buffer: Buffer) -> list[Tensor]:
        """The layout's entries, as views of `buffer`."""
        if buffer not in self._places:
            self._places[buffer] = self.views(buffer.bytes)
        return self._places[buffer]

    def views(self, bytes_: Tensor) -> list[Tensor]:
        return [
            memory.view(bytes_, offset, torch.float32, shape)
            for offset, shape in zip(self._offsets, self._shapes, strict=True)
        ]

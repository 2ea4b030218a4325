"""Where each entry of the layout lies in a sum that is in host memory.

The parameters go from the last to the first, which is about the order in which a backward pass
ends them, and the buffers follow. Those whose size would put the next off a cache line come after
the others, so that an optimizer can use nearly all gradients where they lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from flockstep._worker import memory
from flockstep._worker.memory import Buffer

# A sum leaves in about this many buckets, of from 1 to 32 MiB unless one entry is larger.
_BUCKETS, _LEAST, _MOST = 32, 1 << 20, 32 << 20


@dataclass(frozen=True)
class Bucket:
    entries: list[int]
    end: int
    """The bytes in it and in those before it."""


class Packing:
    def __init__(self, shapes: Sequence[torch.Size], parameters: int) -> None:
        self._shapes, sizes = shapes, [4 * shape.numel() for shape in shapes]
        order = sorted(range(parameters), key=lambda i: (sizes[i] % memory.ALIGNMENT != 0, -i))
        least = min(max(sum(sizes) // _BUCKETS, _LEAST), _MOST)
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
            self._places[buffer] = [
                memory.view(buffer.bytes, offset, torch.float32, shape)
                for offset, shape in zip(self._offsets, self._shapes, strict=True)
            ]
        return self._places[buffer]

"""Shared memory: the runtime's buffers, and the bytes of tensors in them."""

import ctypes
import mmap
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from flockstep._worker.channel import Message

ALIGNMENT = 64
"""As torch's own allocations have. Some kernels round differently at other addresses."""

_CLOSE_ON_EXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def new_file(name: str) -> int:
    """An empty memory file. Some Pythons, such as conda-forge's, lack `os.memfd_create`."""
    if (file := int(_libc.memfd_create(name.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return file


def map_file(file: int) -> Tensor:
    """The bytes of a memory file, which stay mapped while any view lives. It closes `file`."""
    try:
        mapping = mmap.mmap(file, 0)
    finally:
        os.close(file)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def place(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    """Aligned offsets for `tensors`, and the bytes that they take together."""
    offsets, end = [], 0
    for tensor in tensors:
        offsets.append(end)
        end += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
    return offsets, end


def view(memory: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A row-major tensor at `offset` in the bytes `memory`."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return memory[offset : offset + size].view(dtype).view(tuple(shape))


def discard(view: Tensor) -> None:
    """Frees the pages of a memory file that only `view` has. They then read as zeros."""
    start = -(-view.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (view.data_ptr() + view.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_REMOVE)


class Buffer:
    """One of the runtime's buffers."""

    def __init__(self, file: int) -> None:
        self.bytes = map_file(file)


class Buffers:
    """The buffers mapped so far. The runtime reuses a few, and sends each one's file once."""

    def __init__(self) -> None:
        self._mapped: dict[int, Buffer] = {}

    def lent(self, loan: Message, file: int | None) -> Buffer:
        for freed in loan["forget"]:
            self._mapped.pop(freed, None)
        if file is None:
            return self._mapped[loan["id"]]
        buffer = Buffer(file)
        if loan["keep"]:
            self._mapped[loan["id"]] = buffer
        return buffer

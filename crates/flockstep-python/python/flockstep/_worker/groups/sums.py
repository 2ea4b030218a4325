"""Sums that lie flat in the device's memory, under names that the runtime gives them."""

import threading
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from flockstep._worker.device import Device, Mark
from flockstep._worker.packing import Bucket, Packing

SLICE_MULTIPLE = 16
"""A member's slice of a chunk has a multiple of so many elements."""
POLL_SECONDS = 0.02
"""How long a group may take to notice that it has been left."""
# Room to round the last chunk up, in the largest group.
_PADDING = SLICE_MULTIPLE * 4096


class FlatSum:
    """It serves a backward pass as an `Outbox` does, and a group reads each bucket from it."""

    is_on_device = True

    def __init__(self, device: Device, packing: Packing) -> None:
        self._device = device
        self.values = device.zeros(packing.buckets[-1].end // 4 + _PADDING)
        self.places = packing.views(self.values.view(torch.uint8))
        self._changed = threading.Condition()
        self._final: list[tuple[int, Mark]] = []
        """For each bucket so far, the elements up to its end, and when they are final."""
        self.release()

    def release(self) -> None:
        """Notes that the compute thread has given the device its last work on these values."""
        self.unused = self._device.main_mark()

    def reset(self) -> None:
        self._final = []

    def send(self, bucket: Bucket, sums: Sequence[Tensor | None]) -> None:
        bucket.fill(self.places, sums)
        with self._changed:
            self._final.append((bucket.end // 4, self._device.mark()))
            self._changed.notify()

    def flush(self) -> None:
        pass

    def wait_for(self, end: int, check: Callable[[], None]) -> Mark:
        """When the elements up to `end` are final. It calls `check` while it waits to hear that."""
        with self._changed:
            while not self._final or self._final[-1][0] < end:
                check()
                self._changed.wait(POLL_SECONDS)
            return next(mark for final, mark in self._final if final >= end)


class Sums:
    """The compute thread and the group's thread may each be the first to name a sum."""

    def __init__(self, device: Device, packing: Packing) -> None:
        self._device, self._packing = device, packing
        self._lock = threading.Lock()
        self._named: dict[str, FlatSum] = {}
        self._spare: list[FlatSum] | None = None

    def __getitem__(self, name: str) -> FlatSum:
        return self._named[name]

    def get_or_make(self, name: str) -> FlatSum:
        with self._lock:
            if name not in self._named:
                made = self._spare.pop() if self._spare else FlatSum(self._device, self._packing)
                made.reset()
                self._named[name] = made
            return self._named[name]

    def forget(self, names: Iterable[str]) -> None:
        with self._lock:
            freed = [self._named.pop(name) for name in names if name in self._named]
            if self._spare is not None:
                self._spare += freed

    def keep_spares(self, *, wanted: bool) -> None:
        """While there is a group, each step needs the memory that the last one had."""
        with self._lock:
            self._spare = [] if wanted else None

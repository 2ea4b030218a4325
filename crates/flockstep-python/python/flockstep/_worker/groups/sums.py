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
        elements = packing.buckets[-1].end // 4 + _PADDING
        with device.as_main():
            self.values = torch.zeros(elements, dtype=torch.float32, device=device.name)
            self.release()
        self.places = packing.views(self.values.view(torch.uint8))
        self._changed = threading.Condition()
        self._final: list[tuple[int, Mark]] = []
        """For each bucket so far, the elements up to its end, and when they are final."""

    def release(self) -> None:
        """Notes that the main thread has given the device its last work on these values."""
        self.unused = self._device.mark()

    def empty(self) -> None:
        """Gives the memory back, and keeps the views, which are slow to make."""
        self.values.untyped_storage().resize_(0)

    def reset(self) -> None:
        self._final = []
        if not (storage := self.values.untyped_storage()).size():
            with self._device.as_main():
                storage.resize_(self.values.nbytes)
                self.release()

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
    """The main thread makes a step's subtrees, and then the group's thread makes their total.

    They take the places of the last step's, so there is never more than one step needs.
    """

    def __init__(self, device: Device, packing: Packing) -> None:
        self._device, self._packing = device, packing
        self._changed = threading.Condition()
        self._named: dict[str, FlatSum] = {}
        self._spare: list[FlatSum] = []
        self.in_group = False

    def __getitem__(self, name: str) -> FlatSum:
        return self._named[name]

    def wait_for(self, name: str, check: Callable[[], None]) -> FlatSum:
        with self._changed:
            while name not in self._named:
                check()
                self._changed.wait(POLL_SECONDS)
            return self._named[name]

    def get_or_make(self, name: str) -> FlatSum:
        with self._changed:
            if name not in self._named:
                made = self._spare.pop() if self._spare else FlatSum(self._device, self._packing)
                made.reset()
                self._named[name] = made
                self._changed.notify()
            return self._named[name]

    def forget(self, names: Iterable[str], *, before_update: bool = False) -> None:
        with self._changed:
            freed = [self._named.pop(name) for name in names if name in self._named]
            for spare in freed if self.in_group else []:
                # An optimizer needs room on a GPU, whose memory is as quick to get again.
                if before_update and not self._device.is_host:
                    spare.empty()
                self._spare.append(spare)

    def drop_spares(self) -> None:
        with self._changed:
            self._spare = []

    def clear(self) -> None:
        with self._changed:
            self._named, self._spare = {}, []

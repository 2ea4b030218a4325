"""Brings a subtree's sum to host memory, a bucket at a time, while the device works on."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from flockstep._worker.device import Device, Mark
from flockstep._worker.memory import Buffer
from flockstep._worker.packing import Bucket, Packing


class Destination(Protocol):
    """Where the sum of a subtree goes."""

    places: list[Tensor]
    is_on_device: bool
    """Whether the sum can be added up in its places."""

    def send(self, bucket: Bucket, sums: Sequence[Tensor | None]) -> None: ...
    def flush(self) -> None: ...


class Outbox:
    def __init__(
        self, device: Device, packing: Packing, buffer: Buffer, announce: Callable[[int], None]
    ) -> None:
        """`announce` is told how many bytes at the start of `buffer` are final."""
        device.pin(buffer)
        self._device, self._announce = device, announce
        self.places, self.is_on_device = packing.places(buffer), device.is_host
        self._flying: deque[tuple[Mark, int]] = deque()

    def send(self, bucket: Bucket, sums: Sequence[Tensor | None]) -> None:
        """Starts to copy the next bucket, whose entries have these `sums`."""
        with self._device.downloading([total for total in sums if total is not None]):
            bucket.fill(self.places, sums)
            self._flying.append((self._device.mark(), bucket.end))
        while self._flying and self._flying[0][0].query():
            self._announce(self._flying.popleft()[1])

    def flush(self) -> None:
        """Waits for the copies."""
        while self._flying:
            copied, end = self._flying.popleft()
            copied.synchronize()
            self._announce(end)

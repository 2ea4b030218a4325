"""Brings a subtree's sum to host memory, a bucket at a time, while the device works on."""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor

from flockstep._worker.device import Device, Mark
from flockstep._worker.memory import Buffer
from flockstep._worker.packing import Bucket, Packing


class Outbox:
    def __init__(
        self, device: Device, packing: Packing, buffer: Buffer, announce: Callable[[int], None]
    ) -> None:
        """`announce` is told how many bytes at the start of `buffer` are final."""
        device.pin(buffer)
        self._device, self._announce = device, announce
        self.places = packing.places(buffer)
        self._flying: deque[tuple[Mark, int]] = deque()

    def send(self, bucket: Bucket, sums: Sequence[Tensor | None]) -> None:
        """Starts to copy the next bucket, whose entries have these `sums`."""
        with self._device.downloading([total for total in sums if total is not None]):
            for index, total in zip(bucket.entries, sums, strict=True):
                if total is None:
                    # To add +0.0 would change a -0.0, which a worker that adds nothing keeps.
                    self.places[index].fill_(-0.0)
                elif total is not self.places[index]:
                    self.places[index].copy_(total, non_blocking=True)
            self._flying.append((self._device.mark(), bucket.end))
        while self._flying and self._flying[0][0].query():
            self._announce(self._flying.popleft()[1])

    def flush(self) -> None:
        """Waits for the copies."""
        while self._flying:
            copied, end = self._flying.popleft()
            copied.synchronize()
            self._announce(end)

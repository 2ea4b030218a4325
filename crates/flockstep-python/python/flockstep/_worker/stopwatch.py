"""The parts of a step's time as the device sees them, which the calls' own times do not show."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from flockstep._worker.channel import Message
from flockstep._worker.device import Device, Mark


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._loads: list[tuple[Mark, Mark]] = []
        self._update: tuple[Mark, Mark, float] | None = None

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Counts the time for which the device has run out of work meanwhile."""
        start = self._device.mark()
        yield
        self._loads.append((start, self._device.mark()))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Counts the time for which the device goes on with the update after the call."""
        start, began = self._device.mark(), time.perf_counter()
        yield
        self._update = start, self._device.mark(), time.perf_counter() - began

    def take(self) -> Message:
        """The seconds since the last call. The device must have been waited for."""
        data = sum(start.elapsed_time(end) for start, end in self._loads) / 1000
        late = 0.0
        if self._update is not None:
            start, end, called = self._update
            late = max(0.0, start.elapsed_time(end) / 1000 - called)
        self._loads, self._update = [], None
        return {"data_seconds": data, "late_update_seconds": late}

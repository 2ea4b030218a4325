"""Computes the micro-batches of one subtree, and waits for the device only after the last.

Losses, counts and flags are read then. A micro-batch is taken to count until its count is known. If
one turns out not to, or a gradient comes after its bucket has left, the subtree is repeated.
"""

from collections.abc import Callable
from typing import Any

from flockstep import _context
from flockstep._worker.buffers import Changes, ModelBuffers
from flockstep._worker.build import Built
from flockstep._worker.channel import Message
from flockstep._worker.compiler import Compiler
from flockstep._worker.device import Device
from flockstep._worker.feeder import Fed, Feeder
from flockstep._worker.measure import Measure
from flockstep._worker.outbox import Outbox
from flockstep._worker.packing import Packing
from flockstep._worker.readings import Readings
from flockstep._worker.slots import Place, Slots
from flockstep._worker.source import Order
from flockstep._worker.stopwatch import Stopwatch

# Keeps the model's random numbers, such as dropout's, apart from those that made its batch.
_MODEL_STREAM = 0x9E3779B97F4A7C15
# After a count of 0, so many subtrees wait for each count. That costs less than repeating them.
_WARY_SUBTREES = 64


class Subtree:
    def __init__(self, built: Built, device: Device, packing: Packing) -> None:
        self._backend, self._model, self._device = built.backend, built.workload.model, device
        self._parameters = len(built.inventory.parameters)
        self.loss = built.workload.loss
        self.compiler = Compiler(built.backend, wanted=built.compiles)
        self.buffers = ModelBuffers(built.inventory)
        self.feeder = Feeder(built.loader, built.train, device)
        self.slots = Slots(built.inventory, packing, device)
        self.stopwatch = Stopwatch(device)
        self._wary = 0
        self.clear()

    def clear(self) -> None:
        self.slots.clear()
        self._readings, self._changes = Readings(), Changes()
        self._measures: list[tuple[Measure, bool]] = []
        """Each with whether its gradient was added."""

    def compute(
        self, order: Order, ahead: list[Order], place: Place, outbox: Outbox | None
    ) -> Message | str:
        """Answers as `Passed` in `protocol.rs`."""
        if place.first:
            self.clear()
        with self.stopwatch.loading():
            fed = self.feeder.get(order, ahead)
        self.compiler.fed(fed.batch)
        self.slots.start(place, outbox)
        try:
            # Activation checkpointing runs the model again in the backward pass.
            with _context.at(order.step, order.epoch), self.compiler.running():
                measure = self.measure(self._model, self.loss, order, fed, self._readings)
                counts = measure.count() > 0 if self._wary or measure.is_counted else True
                if counts:
                    self.slots.backward(measure.total, borrowed=self.compiler.lends_gradients())
            self.slots.finish(self.buffers.note(self._changes) if counts else [])
        finally:
            self.buffers.rewind()
        self._measures.append((measure.without_graph(), counts))
        return self._conclude(outbox) if place.last else "partway"

    def measure(
        self, model: Any, loss: Callable[..., Any], order: Order, fed: Fed, readings: Readings
    ) -> Measure:
        self._device.await_uploads()
        self._backend.seed(order.seed ^ _MODEL_STREAM)
        with self._backend.autocast():
            result = loss(model, fed.batch)
        return Measure.of(result, fed.samples, fed.has_ignored, readings)

    def _conclude(self, outbox: Outbox | None) -> Message | str:
        changes = self._changes.read(self._readings)
        spoiled = self._readings.number(self.slots.finiteness.spoiled)
        if outbox is not None:
            outbox.flush()
        elif not self._device.is_host:
            # The device has work in hand now, and will have none after the wait.
            self.feeder.run_ahead()
        finite = not spoiled()
        measures = [measure.message() for measure, _ in self._measures]
        empty = [added for measure, added in self._measures if not measure.count()]
        self._wary = _WARY_SUBTREES if empty else max(self._wary - 1, 0)
        if any(empty) or self.slots.spoiled:
            self.clear()
            return "again"
        averaged, exact = changes()
        summed = {
            "measures": measures,
            "touched": sorted(self.slots.touched) + [self._parameters + i for i in averaged],
            "exact": exact,
            "reproducible": self._backend.reproducible,
            "finite": finite,
            "peak_memory": self._device.peak_memory(),
        }
        self._changes = Changes()
        return {"summed": summed | self.stopwatch.take()}

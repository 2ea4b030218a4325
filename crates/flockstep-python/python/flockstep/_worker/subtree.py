"""Computes the micro-batches of one subtree, and waits for the device only after the last.

Losses, counts and flags are read then. A micro-batch is taken to count until its count is known. If
one turns out not to, or a gradient comes after its bucket has left, the subtree is repeated.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from flockstep._loss import Contrastive, Loss, LossFunction
from flockstep._worker import divisors, notes, process
from flockstep._worker.buffers import Changes, ModelBuffers
from flockstep._worker.build import Built
from flockstep._worker.channel import Message
from flockstep._worker.compiler import Compiler
from flockstep._worker.coupling import Coupling
from flockstep._worker.device import Device
from flockstep._worker.feed.feeder import Fed, Feeder
from flockstep._worker.feed.source import Loaded, Order
from flockstep._worker.measure import Measure, scalar
from flockstep._worker.outbox import Destination
from flockstep._worker.packing import Packing
from flockstep._worker.readings import Readings
from flockstep._worker.slots import Place, Slots
from flockstep._worker.stopwatch import Stopwatch

# Keeps the model's random numbers, such as dropout's, apart from those that made its batch.
_MODEL_STREAM = 0x9E3779B97F4A7C15
# After a count of 0, so many subtrees wait for each count. That costs less than repeating them.
_WARY_SUBTREES = 64
# One forward pass in so many is made twice, which costs a third of a percent.
_AUDIT_EVERY = 100


class Subtree:
    def __init__(self, built: Built, device: Device, packing: Packing) -> None:
        self._backend, self._model, self._device = built.backend, built.workload.model, device
        self._parameters = len(built.inventory.parameters)
        self._objective, self.coupling = built.objective, Coupling(self._running)
        self.compiler = Compiler(built.backend, wanted=built.compiles)
        self.buffers = ModelBuffers(built.inventory)
        self.feeder = Feeder(built.loader, device)
        self.slots = Slots(built.inventory, packing, device)
        self.stopwatch = Stopwatch(device)
        self.from_mean = False
        """Whether backward passes start from a share of the mean, as a hook minds the scale."""
        self.sees_divisors = False
        """Whether a bare mean has had one of torch's losses in sight."""
        self._built = built
        self._wary = self._passes = 0
        self._boost: float | None = None
        self.buffers.follow(built.rules)
        self.clear()

    @contextmanager
    def on_trial(self, boost: float) -> Iterator[None]:
        """Within it, attributes are not rewound, and backward passes are scaled by `boost`."""
        self._boost = boost
        try:
            yield
        finally:
            self._boost = None

    def clear(self) -> None:
        self.slots.clear()
        # A pass that is given up may leave a gradient, to which autograd would add the next.
        for parameter in self._built.inventory.parameters.values():
            parameter.grad = None
        self._readings, self._changes = Readings(), Changes()
        self._measures: list[tuple[Measure, bool]] = []
        """Each with whether its gradient was added."""
        self._source_notes: list[Any] = []
        self._repeats: list[tuple[Measure, Measure]] = []
        self._checks: list[Callable[[], None]] = []

    def compute(
        self, order: Order, ahead: list[Order], place: Place, outbox: Destination | None
    ) -> Message | str:
        """Answers as `Passed` in `protocol.rs`."""
        if place.first:
            self.clear()
        with nullcontext() if self.feeder.has(order) else self.stopwatch.loading():
            fed = self.feeder.get(order, ahead)
        if fed.samples:
            self.compiler.fed(fed.batch)
        self.slots.start(place, outbox)
        try:
            measure, counts = self._pass(order, fed) if fed.samples else (_nothing(), False)
            self.slots.finish(self.buffers.note(self._changes, fed.samples) if counts else [])
        except (RuntimeError, process.Interrupted) as error:
            if isinstance(error, RuntimeError) and not self._backend.gives_way_to(error):
                raise
            self.clear()
            self.coupling.forget()
            return "again"
        finally:
            self.rewind()
        self._measures.append((measure.without_graph(), counts))
        self._source_notes.append(fed.note)
        return self._conclude(outbox) if place.last else "partway"

    def forward(self, order: Order, loaded: Loaded) -> Measure:
        """A forward pass that is part of no subtree. The caller rewinds."""
        fed = Fed.of(loaded, self._device)
        turn = self._objective.of(order.step)
        with order.context(), turn.taken(), self.compiler.running():
            return self.measure(self._model, turn.loss, order, fed, Readings()).without_graph()

    def rewind(self) -> None:
        """Undoes what running the model has done to it."""
        self.buffers.rewind()
        if self._boost is None:
            self._built.attributes.rewind()

    def measure(
        self, model: Any, loss: Callable[..., Any], order: Order, fed: Fed, readings: Readings
    ) -> Measure:
        self._device.await_uploads()
        has_graph = torch.is_grad_enabled()
        scales = self._objective.of(order.step if has_graph else 1).scales
        recorder = divisors.Recorder() if self.sees_divisors and not has_graph else None
        with self._running(order.seed), recorder or nullcontext():
            result = loss(model, fed.batch)
        if isinstance(result, Loss):
            return Measure.of(result, readings)
        mean = scalar(result)
        terms = divisors.terms(mean) if recorder is None else recorder.terms
        is_seen = any(term.is_loss for term in terms)
        if self._boost is not None:
            scales.learn(terms, fed.samples)
            self.sees_divisors |= is_seen
        weight, conflict = scales.weigh(terms, fed.samples)
        doubts: dict[str, float | Tensor] = {}
        if has_graph and not self._built.is_whole:
            doubts["its terms have divisors that are not in proportion"] = conflict
        if not is_seen and fed.has_ignored is not None:
            doubts["the batch has labels of -100"] = fed.has_ignored
        return Measure.of_mean(mean, fed.samples, terms, weight, doubts, readings)

    def _running(self, seed: int) -> AbstractContextManager[object]:
        self._backend.seed(seed ^ _MODEL_STREAM)
        return self._backend.autocast()

    def _load(self, order: Order) -> Fed:
        # An exception would end a stream's generator for good.
        with process.interruptible(may=False):
            return Fed.of(self._built.train.load(order), self._device)

    def _loss(self, order: Order) -> LossFunction:
        given = self._objective.of(order.step).loss
        if not isinstance(given, Contrastive) or self._boost is not None:
            return given

        def embed(other: Order) -> Any:
            fed = self._load(other)
            self._device.await_uploads()
            # With a graph, as in the second pass. Other kernels might draw other random numbers.
            try:
                with other.context(), self._running(other.seed):
                    return given.embed(self._model, fed.batch)
            finally:
                self.rewind()

        return self.coupling.loss(given, self._model, order, embed)

    def _pass(self, order: Order, fed: Fed) -> tuple[Measure, bool]:
        """Runs a micro-batch forward and, if it counts, backward."""
        inventory, lends = self._built.inventory, self.compiler.lends_gradients()
        writes = inventory.writes()
        self._passes += self._boost is None
        audits = self._passes % _AUDIT_EVERY == _AUDIT_EVERY - 1 and not lends
        # Activation checkpointing runs the model again in the backward pass.
        with (
            order.context(),
            self._objective.of(order.step).taken(),
            self.compiler.running(),
            self._backend.insisting(),
            # `set_grad_enabled` acts before it is entered, so an interrupt can leave it in force.
            torch.enable_grad(),
            # A trial is repeated until it ends, and the signal would keep coming.
            process.interruptible(may=self._boost is None),
        ):
            loss = self._loss(order)
            first = self._audit(loss, order) if audits and self._backend.reproducible else None
            measure = self.measure(self._model, loss, order, fed, self._readings)
            if counts := measure.count() > 0 if self._wary or measure.is_counted else True:
                self.slots.backward(*self._start(measure), borrowed=lends)
        self.slots.check_no_stray()
        inventory.check_writes(writes)
        if first is not None:
            self._repeats.append((first, measure.without_graph()))
        return measure, counts

    def _audit(self, loss: LossFunction, order: Order) -> Measure:
        """Loads and runs a micro-batch once more, as some code changes its ways late in a run."""
        sample, fed = self._built.inventory.sample(), self._load(order)
        measure = self.measure(self._model, loss, order, fed, self._readings).without_graph()
        self._checks.append(self._built.inventory.compare(sample, self._readings))
        self.rewind()
        return measure

    def _start(self, measure: Measure) -> tuple[Tensor, divisors.Weight | None]:
        """What a backward pass starts from, and what its gradients are then multiplied by."""
        if self._boost is not None and self._boost != 1:
            return measure.total * self._boost, 1 / self._boost
        if not self.from_mean:
            return measure.total, None
        mean = measure.total / measure.weight if measure.mean is None else measure.mean
        return mean / self._built.micro_batches, measure.weight * self._built.micro_batches

    def _conclude(self, outbox: Destination | None) -> Message | str:
        changes = self._changes.read(self._readings)
        spoiled = self._readings.number(self.slots.finiteness.spoiled)
        if outbox is not None:
            outbox.flush()
        if not self._device.is_host and (outbox is None or outbox.is_on_device):
            # The device has work in hand now, and will have none after the wait.
            self.feeder.run_ahead()
        finite = not spoiled()
        for check in self._checks:
            check()
        measures = [measure.message() for measure, _ in self._measures]
        empty = [added for measure, added in self._measures if not measure.count()]
        self._wary = _WARY_SUBTREES if empty else max(self._wary - 1, 0)
        if any(empty) or self.slots.spoiled:
            self.clear()
            return "again"
        if any(first.message()["loss"] != then.message()["loss"] for first, then in self._repeats):
            self._backend.not_reproducible(
                "a micro-batch gave another loss when it was loaded and computed again; keep no "
                "state in the data or the loss, and draw from the global generators"
            )
        averaged, on_buffers = changes()
        own = (measure.notes for measure, added in self._measures if added)
        summed = {
            "measures": measures,
            "touched": sorted(self.slots.touched) + [self._parameters + i for i in averaged],
            "notes": on_buffers + notes.write(own, self._source_notes, self._built.micro_batches),
            "reproducible": self._backend.reproducible,
            "finite": finite,
            "peak_memory": self._device.peak_memory(),
        }
        self._changes = Changes()
        return {"summed": summed | self.stopwatch.take()}


def _nothing() -> Measure:
    return Measure.of(Loss(sum=torch.zeros(()), count=0), Readings())

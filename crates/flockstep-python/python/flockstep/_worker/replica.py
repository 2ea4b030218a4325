"""One replica of a workload, on its device.

Invariants:
- Only `step` and `load` change the state.
- The user's code always starts from generators that were seeded for that very piece of work.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from flockstep import _context
from flockstep._worker import device, means
from flockstep._worker.build import Built
from flockstep._worker.channel import Message
from flockstep._worker.feeder import Fed
from flockstep._worker.memory import Buffer
from flockstep._worker.outbox import Outbox
from flockstep._worker.packing import Packing
from flockstep._worker.readings import Readings
from flockstep._worker.slots import Place
from flockstep._worker.source import Order
from flockstep._worker.state import Snapshot
from flockstep._worker.subtree import Subtree

# A first micro-batch that takes less is timed again, as is any on a GPU: it sets kernels up.
_QUICK_SECONDS = 0.5


class Replica:
    def __init__(self, built: Built) -> None:
        self._built, self._workload, self._backend = built, built.workload, built.backend
        self._device = device.activate(self._backend.device)
        self._backend.settle()
        self._move_to(self._device.name)
        self._parameters = list(built.inventory.parameters.values())
        self.packing = Packing(built.inventory.shapes, len(self._parameters))
        self.subtree, self.state = Subtree(built, self._device, self.packing), built.state
        self._buffers = self.subtree.buffers
        self._first_seconds = 0.0

    def prepare(self, orders: list[Order], announce: Callable[[], None]) -> None:
        """Computes the first of `orders`, and all if anything is compiled, which is `announce`d."""
        subtree, train = self.subtree, self._built.train
        subtree.loss = subtree.compiler.wrap(subtree.loss, lambda: list(map(train.load, orders)))
        with subtree.compiler.compiling(announce):
            try:
                self._first_seconds = self._time(orders[0])
            except Exception:
                # Otherwise the step that needs this micro-batch will say why it fails.
                if subtree.compiler.in_use:
                    raise
            for order in orders[1:] if subtree.compiler.in_use else []:
                self._time(order)

    def probe(self, order: Order) -> float | None:
        """The seconds of one micro-batch. If it fails, the step that needs it will say why."""
        warms_up = self.subtree.compiler.in_use or not self._device.is_host
        if self._first_seconds > _QUICK_SECONDS and not warms_up:
            return self._first_seconds
        with suppress(Exception):
            return self._time(order)
        return None

    def outbox(self, buffer: Buffer, announce: Callable[[int], None]) -> Outbox:
        return Outbox(self._device, self.packing, buffer, announce)

    def unload(self, outbox: Outbox) -> None:
        """Exports the sum that was kept on the device."""
        sums = self.subtree.slots.take()
        for bucket in self.packing.buckets:
            outbox.send(bucket, [sums[index] for index in bucket.entries])
        outbox.flush()

    def step(self, update: Message, divisors: Message, buffer: Buffer | None) -> bool:
        """Steps with the sum in `buffer`, or else the one that was kept, if that is finite."""
        if buffer is not None:
            self._device.pin(buffer)
        sums = self.subtree.slots.take() if buffer is None else self.packing.places(buffer)
        self.subtree.clear()
        gradients, buffers, count = {}, {}, len(self._parameters)
        with self.subtree.stopwatch.updating():
            for index in update["touched"]:
                if (total := sums[index]) is None:
                    raise RuntimeError(f"entry {index} was touched, but has no sum")
                if index < count:
                    parameter = self._parameters[index]
                    gradients[parameter] = means.like(parameter, total, self._device)
                else:
                    buffers[index - count] = total.to(self._device.name, non_blocking=True)
            parts = list(gradients.values()), list(buffers.values())
            if finite := means.divide(*parts, self._device, **divisors):
                self._buffers.assign(buffers, update["exact"])
                self._update(gradients, update)
        return finite

    def _update(self, gradients: dict[torch.Tensor, torch.Tensor], update: Message) -> None:
        built, step = self._built, update["step"]
        self._backend.seed(update["seed"])
        with _context.at(step, update["epoch"]):
            built.stepper.step(step, gradients, update["rate"])
            self.state.step, self.state.epoch = step, update["epoch"]
            if self._workload.after_step is not None:
                sample = built.inventory.frozen_sample()
                with torch.no_grad():
                    self._workload.after_step(self._workload.model, step)
                built.inventory.check_frozen(sample, self.state.held_storages)
        self._buffers.commit()

    def load(self, snapshot: Snapshot) -> None:
        self.state.load(snapshot)
        self._buffers.commit()

    def evaluate(self, split: int, seed: int, samples: list[int]) -> Message:
        workload, state = self._workload, self.state
        source = list(self._built.validation.values())[split]
        order = Order(state.step, state.epoch, seed, tuple(samples))
        model = workload.model if workload.eval_model is None else workload.eval_model
        with self._inspecting(model), self.subtree.compiler.running():
            fed = Fed.of(source, order, source.load(order), self._device)
            loss = workload.eval_loss or workload.loss
            return self.subtree.measure(model, loss, order, fed, Readings()).message()

    def export(self, folder: Path, seed: int) -> bool:
        """Runs the workload's `export`, if it has one."""
        if self._workload.export is None:
            return False
        folder.mkdir(exist_ok=True)
        self._backend.seed(seed)
        with self._inspecting(self._workload.model, rewind=False):
            self._workload.export(self._workload.model, folder)
        return True

    def _time(self, order: Order) -> float:
        started = time.perf_counter()
        try:
            self.subtree.compute(order, [], Place(), None)
        finally:
            self.subtree.clear()
        return time.perf_counter() - started

    @contextmanager
    def _inspecting(self, model: nn.Module, *, rewind: bool = True) -> Iterator[None]:
        """Evaluation mode with no gradients. Each submodule then gets its own mode back."""
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.no_grad(), _context.at(self.state.step, self.state.epoch):
                yield
        finally:
            for module, training in modes:
                # Some modules do work in `train`, which also sets their children. Those come later.
                if module.training != training:
                    module.train(training)
                module.training = training
            if rewind:
                self._buffers.rewind()

    def _move_to(self, device: torch.device) -> None:
        workload = self._workload
        for module in (workload.model, workload.eval_model, workload.loss, workload.eval_loss):
            if isinstance(module, nn.Module):
                module.to(device)
        for held in workload.state.values():
            if isinstance(held, nn.Module):
                held.to(device)
        for parameter in self._built.inventory.outside.values():
            parameter.data = parameter.data.to(device)
        if device.type != "cpu":
            self._built.stepper.settle()

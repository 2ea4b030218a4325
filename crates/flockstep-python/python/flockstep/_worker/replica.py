"""One replica of a workload, on its device.

Invariants:
- Only `apply` and `load` change the state.
- The user's code always starts from generators that were seeded for that very piece of work.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flockstep import _context
from flockstep._worker import nested
from flockstep._worker.buffers import ModelBuffers
from flockstep._worker.build import Built
from flockstep._worker.channel import Message
from flockstep._worker.measure import Measure, labels_of
from flockstep._worker.memory import Buffer
from flockstep._worker.slots import Slots
from flockstep._worker.source import Order, Source
from flockstep._worker.state import Snapshot

# Keeps the model's random numbers, such as dropout's, apart from those that made its batch.
_MODEL_STREAM = 0x9E3779B97F4A7C15
# A probe that takes less is run again, as is any on a GPU: the first run sets kernels up.
_QUICK_SECONDS = 0.5


class Replica:
    def __init__(self, built: Built) -> None:
        self._built, self._workload, self._backend = built, built.workload, built.backend
        self._backend.activate()
        self._move_to(self._backend.device)
        self._parameters = list(built.inventory.parameters.values())
        self._buffers = ModelBuffers(built.inventory)
        self.slots, self.state = Slots(built.inventory, self._backend.device), built.state
        # How long the latest micro-batch took to load.
        self.data_seconds = 0.0

    def compute(self, order: Order, ahead: list[Order], slot: int, home: Buffer | None) -> Message:
        self.slots.clear(slot)
        asked = time.perf_counter()
        batch = self._built.loader.get(order, ahead)
        self.data_seconds = time.perf_counter() - asked
        touched: set[int] = set()
        try:
            with _context.at(order.step, order.epoch):
                model, loss = self._workload.model, self._workload.loss
                measure = self._measure(model, loss, self._built.train, order, batch)
                if measure.count:
                    touched = self.slots.backward(measure.total, slot, home)
        finally:
            changed = self._buffers.rewind()
        if measure.count:
            averaged = self._buffers.averaged(changed)
            self.slots.complete(slot, averaged)
            touched |= {len(self._parameters) + i for i in changed if i < len(averaged)}
        return {
            "measure": measure.message(),
            "touched": sorted(touched),
            "exact": self._buffers.encode_exact(changed),
            "reproducible": self._backend.reproducible,
        }

    def probe(self, order: Order, home: Buffer | None) -> float | None:
        """The seconds of one micro-batch. If it fails, the step that needs it will say why."""
        try:
            for _ in range(2):
                started = time.perf_counter()
                self.compute(order, [], 0, home)
                self._backend.synchronize()
                seconds = time.perf_counter() - started
                if seconds > _QUICK_SECONDS and self._backend.device.type == "cpu":
                    break
        except Exception:
            return None
        finally:
            self.slots.clear(0)
        return seconds

    def apply(self, update: Message, buffer: Buffer) -> None:
        built, step, count = self._built, update["step"], len(self._parameters)
        values = buffer.entries_on(self._backend.device, built.inventory.shapes)
        touched = update["touched"]
        self._buffers.assign({i - count: values[i] for i in touched if i >= count}, update["exact"])
        self._backend.seed(update["seed"])
        with _context.at(step, update["epoch"]):
            gradients = {self._parameters[i]: values[i] for i in touched if i < count}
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
        with self._inspecting(model):
            loss = workload.eval_loss or workload.loss
            return self._measure(model, loss, source, order, source.load(order)).message()

    def export(self, folder: Path, seed: int) -> bool:
        """Runs the workload's `export`, if it has one."""
        if self._workload.export is None:
            return False
        folder.mkdir(exist_ok=True)
        self._backend.seed(seed)
        with self._inspecting(self._workload.model, rewind=False):
            self._workload.export(self._workload.model, folder)
        return True

    def _measure(
        self, model: nn.Module, loss: Callable[..., Any], source: Source, order: Order, batch: Any
    ) -> Measure:
        samples = source.count(order, batch)
        # Read before the loss runs, as it may take the labels out of the batch.
        labels = labels_of(batch)
        batch = nested.to_device(batch, self._backend.device)
        self._backend.seed(order.seed ^ _MODEL_STREAM)
        with self._backend.autocast():
            result = loss(model, batch)
        return Measure.of(result, labels, samples)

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

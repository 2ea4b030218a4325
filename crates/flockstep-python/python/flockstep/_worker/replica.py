"""One replica of a workload, on its device.

Invariants:
- Only `step`, `settle`, `evaluated` and `load` change the state.
- The user's code always starts from generators that were seeded for that very piece of work.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from flockstep import _context
from flockstep._errors import UsageError
from flockstep._worker import copies, device, means, modes, notes, predictions, rounding, rules
from flockstep._worker.build import Built
from flockstep._worker.channel import Message, as_text
from flockstep._worker.feed.feeder import Fed
from flockstep._worker.feed.source import Order
from flockstep._worker.groups.sums import Sums
from flockstep._worker.hooks import StepHooks
from flockstep._worker.memory import Buffer
from flockstep._worker.outbox import Outbox
from flockstep._worker.packing import Packing
from flockstep._worker.readings import Readings
from flockstep._worker.slots import Place
from flockstep._worker.state import Snapshot
from flockstep._worker.subtree import Subtree
from flockstep._worker.trial import Trial

# A first micro-batch that takes less is timed again, as is any on a GPU: it sets kernels up.
_QUICK_SECONDS = 0.5


class Replica:
    def __init__(self, built: Built) -> None:
        self._built, self._workload, self._backend = built, built.workload, built.backend
        self.device = device.activate(self._backend.device)
        self._backend.settle()
        self._move_to(self.device.name)
        self._parameters = list(built.inventory.parameters.values())
        self.packing = Packing(built.inventory.shapes, len(self._parameters))
        self.sums = Sums(self.device, self.packing)
        self.subtree, self.state = Subtree(built, self.device, self.packing), built.state
        self._buffers = self.subtree.buffers
        self._hooks, self._derive = StepHooks(self._parameters), rules.derived(self._workload.model)
        self._copies = copies.find(self._workload) if built.has_init else []
        self._first_seconds = 0.0
        self._untried: list[Order] = []
        self._unsettled: Callable[[], None] | None = None
        """The rest of an update that waits for the weights of the other holders."""
        self._gatherer, self._logs = predictions.Gatherer(), _no_logs()
        built.attributes.commit()

    def prepare(self, orders: list[Order], announce: Callable[[], None]) -> None:
        """Tries the workload on `orders`. If anything is compiled for them, that is `announce`d."""
        with torch.no_grad():
            for copy, original in self._copies:
                copy.copy_(original)
        subtree, train = self.subtree, self._built.train
        compiler = subtree.compiler
        # A stream may end within these, and then a later step has the samples.
        orders = [o for o in map(train.placed, orders) if not o.reads or train.load(o).samples]
        self._built.objective.compile(
            lambda loss: compiler.wrap(loss, lambda: [train.load(order).batch for order in orders])
        )
        for own in self._by_turn(orders) if orders else ():
            trial = Trial(self._built, subtree, own)
            with compiler.compiling(announce):
                try:
                    self._first_seconds = trial.first_pass()
                except Exception as error:
                    # Otherwise the step that needs this micro-batch will say why it fails.
                    if compiler.in_use or isinstance(error, UsageError):
                        raise
                    self._untried = orders
                    return
                for order in own[1:] if compiler.in_use else []:
                    trial.compute(order)
            trial.conclude()

    def retry(self) -> None:
        """Makes a trial that failed at the start, as no worker may train without what it learns."""
        for own in self._by_turn(self._untried) if self._untried else ():
            trial = Trial(self._built, self.subtree, own)
            trial.first_pass()
            trial.conclude()
        self._untried = []

    def _by_turn(self, orders: list[Order]) -> list[list[Order]]:
        if (turns := len(self._built.objective.turns)) == 1:
            return [orders]
        return [[replace(order, step=turn + 1) for order in orders] for turn in range(turns)]

    def probe(self, order: Order) -> float | None:
        """The seconds of one micro-batch. If it fails, the step that needs it will say why."""
        warms_up = self.subtree.compiler.in_use or not self.device.is_host
        if self._first_seconds > _QUICK_SECONDS and not warms_up:
            return self._first_seconds
        with suppress(Exception):
            return self._time(self._built.train.placed(order))
        return None

    def outbox(self, buffer: Buffer, announce: Callable[[int], None]) -> Outbox:
        return Outbox(self.device, self.packing, buffer, announce)

    def unload(self, outbox: Outbox, named: str | None = None) -> None:
        """Exports the sum that is `named`, or else the one that was kept."""
        sums = self._on_device(named)
        for bucket in self.packing.buckets:
            outbox.send(bucket, [sums[index] for index in bucket.entries])
        outbox.flush()

    def step(
        self, update: Message, divisors: Message, buffer: Buffer | None, named: str | None = None
    ) -> bool:
        """Steps with the sum in `buffer`, or else one on the device, if that is finite."""
        if buffer is not None:
            self.device.pin(buffer)
        sums = self._on_device(named) if buffer is None else self.packing.places(buffer)
        self.subtree.clear()
        gradients, buffers, count = {}, {}, len(self._parameters)
        with self.subtree.stopwatch.updating(), _context.at(update["step"], update["epoch"]):
            for index in update["touched"]:
                if (total := sums[index]) is None:
                    raise RuntimeError(f"entry {index} was touched, but has no sum")
                if index < count:
                    parameter = self._parameters[index]
                    gradients[parameter] = means.like(parameter, total, self.device)
                else:
                    buffers[index - count] = total.to(self.device.name, non_blocking=True)
            if self._built.inventory.may_thaw:
                held = set(self._built.stepper.held())
                gradients = {p: gradient for p, gradient in gradients.items() if p in held}
            if (norm := self._divide(gradients, list(buffers.values()), divisors)) is not None:
                on_buffers, own, on_source = notes.read(update["notes"])
                self._built.train.commit(update["step"], on_source)
                self._buffers.assign(buffers, on_buffers, divisors["micro_batches"])
                self._derive()
                self._update(gradients, update, norm, own)
        if named is not None:
            self.sums[named].release()
        return norm is not None

    def _on_device(self, named: str | None) -> Sequence[Tensor | None]:
        return self.subtree.slots.take() if named is None else self.sums[named].places

    def _divide(
        self, gradients: dict[Tensor, Tensor], buffers: list[Tensor], by: Message
    ) -> float | None:
        sums, weight = list(gradients.values()), by["weight"]
        if self._hooks:
            if means.divide(sums, buffers, self.device, weight, None) is None:
                return None
            self._hooks.run(gradients)
            weight = 1
        return means.divide(sums, buffers, self.device, weight, by["clip_norm"])

    def _update(
        self, gradients: dict[Tensor, Tensor], update: Message, norm: float, own_notes: list[object]
    ) -> None:
        built, idle = self._built, []
        if built.shares.is_partial:
            idle, gradients = built.shares.idle(gradients), built.shares.begin(gradients)
        self._backend.seed(update["seed"])
        with built.stepper.stepped(update, gradients, idle):
            self.state.step, self.state.epoch = update["step"], update["epoch"]
            if built.shares.is_partial:
                self._unsettled = partial(self._conclude, update, norm, own_notes)
            else:
                if self._workload.after_step is not None:
                    built.stepper.show(gradients)
                self._conclude(update, norm, own_notes)

    def _conclude(self, update: Message, norm: float, own_notes: list[object]) -> None:
        built, step, loss = self._built, update["step"], float(update["loss"])
        self._logs = logs = _no_logs()
        rates = built.stepper.rates
        logs["logs"] |= {f"lr/{n}": rate for n, rate in enumerate(rates) if rate != rates[0]}
        logs["logs"] |= {"grad_norm": norm} | ({"lr": rates[0]} if rates else {})
        if (turns := len(built.objective.turns)) > 1:
            logs["logs"][f"loss/{(step - 1) % turns}"] = loss
        if self._workload.after_step is not None:
            told = _context.Update(
                loss=loss,
                metrics=_context.numbers("metrics", update["metrics"]),
                notes=own_notes,
                rate=rates[0] if rates else None,
                grad_norm=norm,
                ends_epoch=update["ends_epoch"],
                _logs=logs if built.is_synchronous else None,
            )
            with self._altering(), _context.at(step, update["epoch"], update=told):
                self._workload.after_step(self._workload.model, step)
        self._commit()

    def settle(self, weights: Buffer | None) -> None:
        """Takes the `weights` that the holders have published, and ends the update."""
        conclude, self._unsettled = self._unsettled, None
        if conclude is not None:
            if weights is not None:
                self._built.shares.adopt(self.packing.places(weights))
            conclude()

    def evaluated(self, metrics: Mapping[str, float], seed: int) -> None:
        self._built.stepper.evaluated(metrics)
        if self._workload.after_evaluation is not None:
            self._backend.seed(seed ^ self.state.step)
            with self._altering(), _context.at(self.state.step, self.state.epoch):
                self._workload.after_evaluation(self._workload.model, metrics)
            self._commit()

    @contextmanager
    def _altering(self) -> Iterator[None]:
        """Around the user's code that may change the state."""
        built = self._built
        sample = built.inventory.sample(only_frozen=True)
        with (
            torch.no_grad(),
            built.attributes.altering(self._backend.not_reproducible),
            rounding.widened(built.rounded if self._workload.state else []),
        ):
            yield
        built.masters.follow()
        built.inventory.check_frozen(sample, self.state.held_storages)

    def _commit(self) -> None:
        self._buffers.commit()
        self.subtree.coupling.forget()

    def remarks(self) -> Message:
        """As `Remarked` in `protocol.rs`."""
        logs, self._logs = self._logs, _no_logs()
        ask = None if self._unsettled else self._workload.should_stop
        with _context.at(self.state.step, self.state.epoch):
            stop = ask and ask()
        reason = stop if isinstance(stop, str) else "the workload's should_stop said so"
        return {k: as_text(v) for k, v in logs.items()} | {"stop": reason if stop else None}

    def load(self, snapshot: Snapshot) -> None:
        self._unsettled = None
        self.state.load(snapshot)
        self._commit()

    def evaluate(self, split: int, seed: int, samples: list[int]) -> Message:
        workload, state = self._workload, self.state
        source = list(self._built.validation.values())[split]
        order = Order(state.step, state.epoch, seed, tuple(samples))
        model = workload.model if workload.eval_model is None else workload.eval_model
        with self._inspecting(model), self.subtree.compiler.running(trains=False):
            fed = Fed.of(source.load(order), self.device)
            loss = workload.eval_loss or workload.loss
            measure = self.subtree.measure(model, loss, order, fed, Readings())
            if workload.metrics is None:
                return measure.message()
            return measure.message() | {"predictions": predictions.encode(measure.predictions)}

    def gather(self, lines: str, seed: int, *, first: bool, last: bool) -> Message:
        self._gatherer.add(lines, first=first)
        if not last or self._workload.metrics is None:
            return {}
        self._backend.seed(seed)
        with _context.at(self.state.step, self.state.epoch):
            return as_text(self._gatherer.conclude(self._workload.metrics))

    def export(self, folder: Path, seed: int) -> bool:
        """Runs the workload's `export`, if it has one."""
        if self._workload.export is None:
            return False
        self._backend.seed(seed)
        with _replacing(folder), self._inspecting(self._workload.model, rewind=False):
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
        try:
            with (
                self._built.stepper.for_inference(),
                modes.kept(model),
                torch.no_grad(),
                _context.at(self.state.step, self.state.epoch),
            ):
                model.eval()
                yield
        finally:
            if rewind:
                self.subtree.rewind()

    def _move_to(self, device: torch.device) -> None:
        workload, losses = self._workload, self._built.objective.modules()
        for module in (workload.model, workload.eval_model, workload.eval_loss, *losses):
            if isinstance(module, nn.Module):
                module.to(device)
        for held in workload.state.values():
            if isinstance(held, nn.Module):
                held.to(device)
        for parameter in self._built.inventory.outside.values():
            parameter.data = parameter.data.to(device)
        if device.type != "cpu":
            self._built.stepper.settle()


def _no_logs() -> dict[str, dict[str, float]]:
    return {"logs": {}, "evaluation": {}}


@contextmanager
def _replacing(folder: Path) -> Iterator[None]:
    """Within it, `folder` starts empty. What it held is deleted only if all goes well."""
    folder = folder.resolve()
    old = folder.with_name(f".{folder.name}.old")
    if old.exists():
        # An export was killed, and this is the last one that was whole.
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        folder.rename(old)
    folder.mkdir(parents=True)
    try:
        yield
    except BaseException:
        if old.exists():
            shutil.rmtree(folder, ignore_errors=True)
            old.rename(folder)
        raise
    shutil.rmtree(old, ignore_errors=True)

"""Builds a workload and describes it, before anything is on the device."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from flockstep import _context
from flockstep._config import Config, Run
from flockstep._errors import UsageError
from flockstep._optimizers import members, parameters_of
from flockstep._worker import compiler, identity, modes, rounding, rules, separable
from flockstep._worker.attributes import Attributes
from flockstep._worker.backend import Backend
from flockstep._worker.buffers import is_expanded
from flockstep._worker.channel import Message
from flockstep._worker.codec import decode_plain
from flockstep._worker.feed import kinds
from flockstep._worker.feed.loader import Loader
from flockstep._worker.feed.source import Collate, Order, Setting, Source, validation_sets
from flockstep._worker.inventory import Inventory
from flockstep._worker.masters import Masters
from flockstep._worker.objective import Objective
from flockstep._worker.shares import Shares
from flockstep._worker.state import State
from flockstep._worker.stepper import Stepper
from flockstep._worker.target import Target
from flockstep._workload import Workload


class Built:
    def __init__(self, settings: Message, total_steps: Callable[[int | None, bool], int]) -> None:
        """`total_steps` asks the runtime, for the length of a dataset and `drop_last`."""
        self._settings, self._total_steps = settings, total_steps
        self.backend, self.compiles = Backend(settings), bool(settings["compile"])
        self.has_init, edition = settings["init"] is not None, settings["edition"]
        self.micro_batches: int = settings["micro_batches"]
        self.is_whole = self.micro_batches == 1
        """Whether a step is a single micro-batch."""
        self.is_synchronous: bool = settings["synchronous"]
        compiler.check(wanted=self.compiles)
        # What the file does at its top level must be the same in every worker, too.
        self.backend.seed_all(settings["seed"])
        self._target = Target(settings["target"])
        self._told: dict[int | None, int] = {}
        self._drop_last, self._may_ask = False, True
        self.workload = workload = self._call()
        self._drop_last = bool(workload.drop_last)
        # Only now is it known that an epoch has a step less than the function was told.
        if workload.drop_last and any(total_steps(n, True) != m for n, m in self._told.items()):
            self._told.clear()
            self.workload = workload = self._call()

        if workload.should_stop is not None and not self.is_synchronous:
            raise UsageError("should_stop= needs --mode sync, in which all replicas are equal")
        self.objective = Objective(workload)
        self.train = self._source("train=", workload.train, workload.collate, workload.shuffle)
        # A schedule or a loss may ask in the middle of a step, when the runtime cannot answer.
        steps = self._steps_of(self.train.length)
        self._may_ask = False
        self.config._built = True
        collate = workload.eval_collate or workload.collate
        self.validation = {
            str(name): self._source(
                f"validation set {name!r}",
                data,
                None if isinstance(data, DataLoader) else collate,
                trains=False,
            )
            for name, data in validation_sets(workload.validation).items()
        }
        # Forked before any sample is read, as a dataset may open its files at its first read.
        has_own = isinstance(workload.train, DataLoader) and not settings["debug"]
        self._loaders = settings["loader_workers"] or (workload.train.num_workers if has_own else 0)
        self.loader = Loader(self.train, self._loaders)
        self._identity = self.train.identity(edition)
        modes.wake(workload.model, parameters_of(workload.optimizer))
        rounds = settings["precision"] == "bf16-weights"
        self.rounded = rounding.narrow(workload.model) if rounds else []
        self._size_buffers()
        self.inventory = inventory = Inventory(workload, edition)
        self.rules = rules.known(inventory, workload.buffers)
        own = [p for name, p in inventory.parameters.items() if name not in inventory.outside]
        if settings["sharded"]:
            separable.check(workload, inventory)
        self.masters = Masters(own if edition > 1 else [], is_shared=settings["sharded"])
        self.attributes = Attributes(workload)
        self.shares = Shares(workload.optimizer, inventory, self.masters)
        self.stepper = Stepper(workload, inventory, self.masters, self.config._value_read("lr"))
        if edition > 1:
            self.stepper.schedule.check(steps)
        self.state = State(
            workload,
            inventory,
            self.stepper,
            self.masters,
            self.attributes,
            self.train,
            self.shares,
        )
        # State that cannot be stored is refused now, and not at the first checkpoint.
        self.state.snapshot()

    def describe(self) -> Message:
        workload, inventory = self.workload, self.inventory
        if self._identity is None:
            self.backend.not_reproducible(identity.VARIES)
        for name, source in self.validation.items():
            if source.length is None:
                raise UsageError(f"validation set {name!r} has no end: give it a length")
        if workload.metrics is not None and not self.validation:
            raise UsageError("metrics= needs validation data, and the workload has none")
        train, metric = self.train.describe(), self.stepper.schedule.metric
        train["shuffle"] &= bool(workload.shuffle)
        decides = metric is not None or workload.after_evaluation is not None
        shapes = list(
            zip([*inventory.parameters, *inventory.averaged], inventory.shapes, strict=True)
        )
        return {
            "name": self._target.name,
            "code": self._target.code(),
            "optimizer": ", ".join(type(one).__name__ for one in members(workload.optimizer)),
            "parameters": shapes[: len(inventory.parameters)],
            "buffers": shapes[len(inventory.parameters) :],
            "frozen": inventory.frozen_digest(),
            "train": train | {"identity": self._identity or "samples that vary"},
            "drop_last": bool(workload.drop_last),
            "validation": [(name, source.length) for name, source in self.validation.items()],
            "clip_norm": None if workload.clip_norm is None else repr(float(workload.clip_norm)),
            "settings": self._target.settings_read(self.config),
            "takes_rate": self.stepper.base_rate is not None,
            "coupled": self.objective.is_coupled and not self.is_whole,
            "reads": ([] if metric is None else [metric]) if decides else None,
            "units": self.shares.describe(is_sharded=self._settings["sharded"]),
            "base_bytes": sum(p.nbytes for p in inventory.frozen.values())
            + sum(
                p.nbytes + 4 * p.numel() * p.requires_grad for p in inventory.parameters.values()
            ),
            "loader_workers": self._loaders,
            "observes": workload.on_event is not None,
        }

    def _size_buffers(self) -> None:
        """Lets buffers that start empty, as per-channel observers' do, take their first size."""
        model, size = self.workload.model, self._settings["micro_batch_size"]
        if all(buffer.numel() for buffer in model.buffers()):
            return
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        order = Order(1, 0, 0, tuple(range(min(size, self.train.length or size))))
        # If it fails, so will the first step, which says why.
        with suppress(Exception), _context.at(1, 0):
            self.workload.loss(model, self.train.load(self.train.placed(order)).batch)
        with torch.no_grad():
            for name, buffer in model.named_buffers():
                if (
                    name in before
                    and buffer.shape == before[name].shape
                    and not is_expanded(buffer)
                ):
                    buffer.copy_(before[name])

    def _source(
        self,
        name: str,
        data: Any,
        collate: Collate | None,
        shuffle: bool = False,
        *,
        trains: bool = True,
    ) -> Source:
        size, seed = self._settings["micro_batch_size"], self._settings["seed"]
        setting = Setting(
            trains, size, self.micro_batches, seed, bool(shuffle), self.is_synchronous
        )
        return kinds.source(name, data, collate, setting)

    def _steps(self, train: Any) -> int:
        return self._steps_of(self._source("the argument of total_steps", train, None).length)

    def _steps_of(self, length: int | None) -> int:
        if length not in self._told:
            if not self._may_ask:
                raise UsageError(
                    "once the workload is built, config.run.total_steps knows only its training "
                    "data: for other data, call it in the workload's function"
                )
            self._told[length] = self._total_steps(length, self._drop_last)
        return self._told[length]

    def _call(self) -> Workload:
        settings, size = self._settings, self._settings["micro_batch_size"]
        seed, device = settings["seed"], self.backend.device
        init = settings["init"] and Path(settings["init"])
        run = Run(
            device=device, seed=seed, micro_batch_size=size, init=init, _total_steps=self._steps
        )
        self.config = Config(decode_plain(settings["set"]), run)
        self.backend.seed_all(seed)
        return self._target.call(self.config)

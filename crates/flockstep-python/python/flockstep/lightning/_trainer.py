"""The caller's `Trainer`: it does what comes before and after the steps, and feeds the loggers."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import CombinedLoader, rank_zero_only
from lightning.pytorch.utilities.seed import isolate_rng

from flockstep._adapters.baton import Baton
from flockstep._adapters.plan import Plan
from flockstep._errors import UsageError
from flockstep._fit import command, result
from flockstep.lightning import _loggers, _refusals, _replica
from flockstep.lightning._loop import Loop

# The steps of a run that only a callback ends.
_ENDLESS = 10**12


class Trainer(lightning.Trainer):
    """`lightning.Trainer`, whose `fit` survives the death of a worker.

    `flockstep=` takes the flags of `flockstep run`, such as `{"workers": 2}`, and `replicas`.
    """

    callbacks: list[Any]
    loggers: list[Any]
    _signal_connector: Any

    def __init__(self, *, flockstep: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        _refusals.check_arguments(kwargs)
        self._flockstep, devices = dict(flockstep or {}), kwargs.get("devices", "auto")
        self._plan: Plan | None = None
        if kwargs.get("num_nodes", 1) > 1 and command.job()[1] == 1:
            raise UsageError("num_nodes is above 1, so start the script with srun or torchrun")
        # This process has one device, for all but training.
        is_list = isinstance(devices, list | tuple) or "," in str(devices)
        one = _indices(devices)[:1] if is_list else 1
        alone = {"strategy": "auto", "num_nodes": 1, "plugins": [LightningEnvironment()]}
        super().__init__(**kwargs | alone | {"devices": one})
        rank_zero_only.rank = self.global_rank
        self._defaults: dict[str, Any] = {
            "deterministic": "strict" if kwargs.get("deterministic") is True else None
        }
        is_all = str(devices) in ("auto", "-1")
        if isinstance(self.accelerator, CPUAccelerator):
            self._defaults |= {"device": "cpu", "workers": None if is_all else int(devices)}
        elif not isinstance(self.accelerator, CUDAAccelerator):
            raise UsageError(f"Flockstep cannot honour the {type(self.accelerator).__name__}")
        elif not is_all:
            self._defaults["device"] = [f"cuda:{index}" for index in _indices(devices)]

    @property
    def world_size(self) -> int:
        """During `fit`, the replicas that a step is sized for."""
        return self._plan.replicas if self._plan else 1

    num_devices = world_size

    @property
    def global_rank(self) -> int:
        return command.job()[0]

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def estimated_stepping_batches(self) -> Any:
        if self._plan:
            self._attach_loader(self._plan)
        return super().estimated_stepping_batches

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if self.fast_dev_run:
            return super().fit(model, *args, **kwargs)  # type: ignore[no-any-return]
        path = kwargs.pop("ckpt_path", args[3] if len(args) > 3 else None)
        if path not in (None, "last"):
            raise UsageError(
                f'Flockstep cannot honour ckpt_path={path!r}. With "last" it resumes its own '
                "latest run, and load_from_checkpoint starts a new one from a file's weights"
            )
        if self.global_step:
            raise UsageError('to train on, give a new Trainer more epochs and ckpt_path="last"')
        defaults = self._defaults | {"seed": os.environ.get("PL_GLOBAL_SEED")}
        root = Path(self.default_root_dir) / "lightning_logs"
        self._plan = Plan(root, self._flockstep, defaults, resume=bool(path))
        try:
            self._data_connector.prepare_data = partial(self._prepare_data, self._plan)
            super().fit(model, *args[:3], **kwargs)
        finally:
            self._plan = None

    def _prepare_data(self, plan: Plan) -> None:
        """The processes of a job take turns, so that only the first downloads anything."""
        del self._data_connector.prepare_data
        with plan.in_turn():
            self._data_connector.prepare_data()

    def _run_stage(self) -> Any:
        if not self._plan:
            return super()._run_stage()
        _refusals.check_module(self)
        loader = self._attach_loader(self._plan)
        with isolate_rng():
            self._run_sanity_check()
        if self.fit_loop.skip:
            return None
        everyone = self.callbacks
        # Flockstep shows the progress.
        self.callbacks = [one for one in everyone if not isinstance(one, _refusals.DISPLAYS)]
        try:
            loop = Loop(self)
            self.fit_loop.reset()
            self.fit_loop.on_run_start()
            loop.begin_step()
            self._run_on_workers(self._plan, loader, loop)
            self.fit_loop.on_run_end()
        finally:
            self.callbacks = everyone

    def _attach_loader(self, plan: Plan) -> Any:
        """Takes the place of the loop's `setup_data`, and counts batches as one device would."""
        fit = self.fit_loop
        if fit._combined_loader is None:
            _refusals.check_loader(loader := fit._data_source.dataloader())
            fit._combined_loader = CombinedLoader(loader)
            samples, accumulation = len(loader.dataset), self.accumulate_grad_batches
            steps = plan.steps_in_epoch(
                samples, loader.batch_size, accumulation, drop_last=loader.drop_last
            )
            fit.max_batches = min(
                math.ceil(samples / loader.batch_size / plan.replicas), steps * accumulation
            )
            every = self.val_check_interval
            self.val_check_batch = (
                every if isinstance(every, int) else max(int(fit.max_batches * every), 1)
            )
            if self.val_check_batch > fit.max_batches and self.check_val_every_n_epoch is not None:
                raise UsageError(
                    f"val_check_interval={every}, but an epoch has {fit.max_batches} batches"
                )
        return fit._combined_loader.flattened[0]

    def _run_on_workers(self, plan: Plan, loader: Any, loop: Loop) -> None:
        module, loggers, run_dir = self.lightning_module, self.loggers, plan.open()
        baton = Baton(run_dir, _replica.kept(self, alone=True), module)
        if plan.is_first_rank:
            baton.hand_over()
        parts: dict[str, Any] = _replica.kept(self, alone=False)

        def feed_loggers(_: object) -> None:
            for message in baton.receive():
                if plan.is_first_rank:
                    _loggers.deliver(message, loggers, self.checkpoint_callbacks)

        described = list(map(_loggers.Description.of, loggers))
        steps = self.estimated_stepping_batches
        arguments = {"precision": self.precision, "max_steps": self.max_steps}
        with self._ready_to_ship():
            plan.train(
                _replica.Replica(self, loader, described, run_dir),
                feed_loggers,
                steps=_ENDLESS if steps == math.inf else steps,
                batch=loader.batch_size,
                accumulation=self.accumulate_grad_batches,
                loader_workers=loader.num_workers,
                arguments=arguments | _decisive(module.hparams, self.optimizers[0]),
            )
        feed_loggers(None)
        parts |= {
            "loop": loop,
            "optimizer": self.optimizers[0],
            "notebook": _replica.Notebook(module),
        }
        result.load(run_dir, parts)
        result.load_weights(module, run_dir)

    @contextmanager
    def _ready_to_ship(self) -> Iterator[None]:
        """Within it, the trainer holds no open loader, no logger and no memory of a GPU."""
        self.fit_loop.epoch_loop.val_loop.teardown()
        loggers, signals = self.loggers, self._signal_connector
        self.loggers, self._signal_connector = [], type(signals)(self)
        self.lightning_module.cpu()
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            self.loggers, self._signal_connector = loggers, signals
            self.strategy.model_to_device()


def _indices(devices: Any) -> list[int]:
    if isinstance(devices, list | tuple):
        return list(devices)
    parts = str(devices).split(",")
    return (
        [int(part) for part in parts if part.strip()] if len(parts) > 1 else [*range(int(devices))]
    )


def _decisive(hparams: Mapping[str, Any], optimizer: Any) -> dict[str, Any]:
    """The settings that are the same in every launch that means the same, so no paths."""
    found = {
        f"hparams.{name}": value
        for name, value in hparams.items()
        if isinstance(value, int | float) or (isinstance(value, str) and "/" not in value)
    }
    # A schedule's first rate may depend on the run's length, which a resume may change.
    groups = [g | {"lr": g.get("initial_lr", g.get("lr"))} for g in optimizer.param_groups]
    for name in ("lr", "weight_decay", "momentum", "betas", "eps"):
        if values := dict.fromkeys(str(group[name]) for group in groups if name in group):
            found[f"optimizer.{name}"] = " ".join(values)
    return found

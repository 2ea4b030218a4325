"""A worker's copy of the `Trainer` and its module, as a `Workload`."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import callbacks as theirs
from lightning.pytorch.trainer import call
from torch.utils.data import RandomSampler

import flockstep
from flockstep._adapters import callbacks, guards, plan
from flockstep._adapters.baton import Baton
from flockstep._fit import result
from flockstep._worker import codec
from flockstep.lightning._effects import Effects
from flockstep.lightning._loggers import Description, StandIn
from flockstep.lightning._loop import Loop, keep_results_in_place
from flockstep.lightning._refusals import STEP_HOOKS, acts_alone

_UNFREEZING = {"requires_grad", "requires_grad_", "unfreeze", "add_param_group"}


def kept(trainer: Any, *, alone: bool) -> dict[str, callbacks.Kept]:
    """The state of the callbacks whose calls one replica makes, or else of the others."""
    return {
        f"{number}.{type(callback).__name__}": callbacks.Kept(
            callback, trainer.lightning_module, ignored=[*STEP_HOOKS, "_fs"]
        )
        for number, callback in enumerate(trainer.callbacks)
        if acts_alone(callback) == alone
    }


class Notebook:
    """What the hooks have noted on the module, such as a list of scores, for the caller."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        own = vars(self._module).items()
        return {n: value for n, value in own if not n.startswith("_") and codec.can_store(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            # An equal one may be of a class that the copy has lost.
            old = vars(self._module).get(name)
            if not codec.can_store(old) or codec.dumps(old, name) != codec.dumps(value, name):
                callbacks.put(self._module, name, value)


@dataclass
class Replica:
    trainer: Any
    loader: Any
    loggers: list[Description]
    run_dir: Path

    def __call__(self, config: flockstep.Config) -> flockstep.Workload:
        trainer, module, loader = self.trainer, self.trainer.lightning_module, self.loader
        self._loop = Loop(trainer)
        state: dict[str, Any] = kept(trainer, alone=False)
        for own in state.values():
            own.to(config.run.device)
        state["loop"] = self._loop
        named = set().union(*(callbacks.names(x, STEP_HOOKS) for x in [module, *trainer.callbacks]))
        self._effects = Effects(module, named)
        self._settle(config.run.device)

        [optimizer], limit = trainer.optimizers, trainer.gradient_clip_val or None
        if by_value := limit and trainer.gradient_clip_algorithm == "value":
            clip = partial(trainer.precision_plugin.clip_grad_by_value, clip_val=limit)
            optimizer.register_step_pre_hook(lambda own, *_: clip(own))
        parts = state | {"optimizer": optimizer, "notebook": Notebook(module)}
        return flockstep.Workload(
            model=module,
            optimizer=optimizer,
            train=loader.dataset,
            collate=lambda samples: module._on_before_batch_transfer(loader.collate_fn(samples)),
            shuffle=isinstance(loader.sampler, RandomSampler),
            drop_last=loader.drop_last,
            loss=self._loss,
            clip_norm=None if by_value else limit,
            state=state,
            after_step=self._after_step,
            unfreezes=[module] if named & _UNFREEZING else [],
            should_stop=lambda: self._loop.has_stopped() and "a callback stopped the training",
            export=lambda _, folder: result.save(folder, parts),
        )

    def _settle(self, device: torch.device) -> None:
        """Makes the trainer a lone process's, on this worker's device."""
        trainer, module = self.trainer, self.trainer.lightning_module
        plan.leave_job()
        keep_results_in_place()
        module.trainer = trainer
        trainer.strategy._root_device, trainer.precision_plugin.device = device, device.type
        self._baton = baton = Baton(self.run_dir, kept(trainer, alone=True), module)
        baton.optimizer = trainer.optimizers[0]
        trainer.loggers = [StandIn(one, number, baton) for number, one in enumerate(self.loggers)]
        trainer.save_checkpoint = baton.wrap("save_checkpoint", trainer.save_checkpoint)
        for callback in filter(acts_alone, trainer.callbacks):
            for hook in _calls(callback):
                vars(callback)[hook] = baton.wrap(hook, getattr(callback, hook))
        module.log = partial(self._log, module.log)
        module.all_gather = partial(self._all_gather, module.all_gather)
        trainer._callback_connector._attach_model_logging_functions()

    def _log(
        self, usual: Callable[..., None], name: str, value: Any, *args: Any, **options: Any
    ) -> None:
        if self._effects.logged is not None:
            self._effects.log(name, value, *args, **options)
        elif self._baton.is_held:
            # The other replicas know nothing of it, so it is for the loggers alone.
            for logger in self.trainer.loggers:
                logger.log_metrics({name: float(value)}, step=self.trainer.global_step)
        else:
            usual(name, value, *args, **options)

    def _all_gather(self, usual: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._effects.logged is not None and self.trainer.world_size > 1:
            raise flockstep.UsageError(
                "Flockstep cannot honour self.all_gather in training_step. For a loss over all of "
                "a step's samples, write a flockstep.Workload with flockstep.Contrastive"
            )
        return usual(*args, **options)

    def _loss(self, _: Any, batch: Any) -> flockstep.Loss:
        trainer, loop, notes = self.trainer, self.trainer.fit_loop.epoch_loop, dict[str, Any]()
        batches, accumulation = loop.batch_progress, trainer.accumulate_grad_batches
        index = 0 if batches.is_last_batch else batches.current.ready
        index += flockstep.context().micro_batch % accumulation
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        arguments = loop._build_kwargs(OrderedDict(), batch, index).values()
        with self._effects.undone(batch, notes):
            output = call._call_strategy_hook(trainer, "training_step", *arguments)
        if output is None:
            raise flockstep.UsageError("Flockstep cannot honour None from training_step")
        mean = output["loss"] if isinstance(output, dict) else output
        # As Lightning has it: each batch weighs the same, and a step that is short counts for less.
        present = min(
            accumulation, trainer.fit_loop.max_batches - index // accumulation * accumulation
        )
        if present < accumulation:
            mean = mean.detach() + (mean - mean.detach()) * (present / accumulation)
        return flockstep.Loss(mean=mean, count=1, notes=notes)

    def _after_step(self, _: Any, __: int) -> None:
        update = flockstep.context().update
        assert update is not None, "this is after_step"
        with guards.same_data(self.loader.dataset, self.loader.collate_fn):
            self._loop.end_step(update, lambda: self._effects.play_back(update.notes))


def _calls(callback: Any) -> list[str]:
    """The hooks in which it does anything."""
    hooks = [h for h in STEP_HOOKS if getattr(type(callback), h) is not getattr(theirs.Callback, h)]
    if type(callback) is theirs.ModelCheckpoint and not (
        callback._every_n_train_steps or callback._train_time_interval
    ):
        hooks.remove("on_train_batch_end")
    return list({*hooks, *callbacks.overridden(callback, STEP_HOOKS)})

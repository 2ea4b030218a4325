"""All that Lightning's loop does between two optimizer steps, and what it keeps meanwhile."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

import flockstep

_CONNECTOR = ["_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx"]
_CONNECTOR += ["_first_loop_iter"]
_RESULT = ["has_reset", "_forward_cache", "_computed", "_update_count"]
_OPTIONS = ["fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute"]
_move = _ResultMetric.to


def keep_results_in_place() -> None:
    """Each `log` walks all that its name has so far, to move it to where it is already."""

    def move(result: Any, *args: Any, **options: Any) -> Any:
        is_there = args == (getattr(vars(result).get("value"), "device", None),)
        return result if is_there else _move(result, *args, **options)

    _ResultMetric.to = move


class Loop:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._epoch = (
            trainer,
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop,
        )
        self._logs, self._batches = trainer._logger_connector, self._epoch.batch_progress
        self._is_paused = False
        """Whether the last step was the run's last, so that no next one was begun."""

    def has_stopped(self) -> bool:
        return bool(self._trainer.should_stop and self._fit._can_stop_early)

    def begin_step(self) -> None:
        if self._batches.is_last_batch or not self._batches.total.ready:
            self._fit.on_advance_start()
            self._epoch.reset()
        self._logs.on_batch_start(None)
        if self._tell("on_train_batch_start", None, self._batches.current.ready) == -1:
            raise flockstep.UsageError("Flockstep cannot honour -1 from on_train_batch_start")

    def end_step(self, update: flockstep.Update, play_back: Callable[[], None]) -> None:
        trainer, epoch, batches = self._trainer, self._epoch, self._batches
        # A finished run is trained on.
        if self._is_paused:
            self.begin_step()
        count = min(trainer.accumulate_grad_batches, self._fit.max_batches - batches.current.ready)
        for _ in range(count):
            batches.increment_ready()
            batches.increment_started()
            batches.increment_processed()
        batches.is_last_batch = update.ends_epoch
        trainer.lightning_module._current_fx_name = "training_step"
        play_back()
        trainer.lightning_module._current_fx_name = None
        steps = epoch.automatic_optimization.optim_progress.optimizer.step
        steps.increment_ready()
        steps.increment_completed()

        epoch.update_lr_schedulers("step", update_plateau_schedulers=False)
        if update.ends_epoch:
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self._tell("on_train_batch_end", {"loss": torch.tensor(update.loss)}, None, epoch.batch_idx)
        self._logs.on_batch_end()
        for _ in range(count):
            batches.increment_completed()
        flockstep.log({k: v for k, v in self._logs.metrics["log"].items() if k != "loss"})
        self._logs.update_train_step_metrics()
        if self._validates(count):
            self._validate()
        epoch.update_lr_schedulers("step", update_plateau_schedulers=True)
        epoch._batches_that_stepped += 1

        if update.ends_epoch or self._is_done():
            self._fit.on_advance_end()
        self._is_paused = self._is_done()
        if not self._is_paused:
            self.begin_step()

    def _is_done(self) -> bool:
        trainer = self._trainer
        at_limit = trainer.global_step == trainer.max_steps
        return at_limit or trainer.current_epoch == trainer.max_epochs or self.has_stopped()

    def _validates(self, count: int) -> bool:
        """Whether any of the step's last `count` batches is one that validation follows."""
        trainer, batches = self._trainer, self._batches
        done = (batches.total if trainer.check_val_every_n_epoch is None else batches.current).ready
        is_due = done % trainer.val_check_batch < count or self.has_stopped()
        return bool(is_due and self._epoch._should_check_val_epoch())

    def _validate(self) -> None:
        first, self._trainer.validating = self._logs._first_loop_iter, True
        for metrics in self._epoch.val_loop.run():
            flockstep.log({k: v for k, v in metrics.items() if v.numel() == 1}, evaluation=True)
        self._trainer.training, self._logs._first_loop_iter = True, first

    def _tell(self, hook: str, *arguments: Any) -> Any:
        call._call_callback_hooks(self._trainer, hook, *arguments)
        return call._call_lightning_module_hook(self._trainer, hook, *arguments)

    def _counters(self) -> list[Any]:
        epoch = self._epoch
        return [
            self._fit.epoch_progress,
            self._batches,
            epoch.scheduler_progress,
            epoch.automatic_optimization.optim_progress,
            epoch.val_loop.batch_progress,
        ]

    def state_dict(self) -> dict[str, Any]:
        trainer, epoch = self._trainer, self._epoch
        schedulers = (config.scheduler.state_dict() for config in trainer.lr_scheduler_configs)
        return {
            "counters": list(map(dataclasses.asdict, self._counters())),
            "flags": (self._is_paused, trainer.should_stop, epoch._batches_that_stepped),
            "validated": dict(epoch.val_loop._seen_batches_per_dataloader),
            "schedulers": [{k: v for k, v in s.items() if not callable(v)} for s in schedulers],
            "logs": {name: getattr(self._logs, name) for name in _CONNECTOR},
            "results": list(map(_stored, epoch._results.values())),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer, epoch, module = self._trainer, self._epoch, self._trainer.lightning_module
        for counter, own in zip(self._counters(), state["counters"], strict=True):
            counter.load_state_dict(own)
        self._is_paused, trainer.should_stop, epoch._batches_that_stepped = state["flags"]
        epoch.val_loop._seen_batches_per_dataloader.clear()
        epoch.val_loop._seen_batches_per_dataloader.update(state["validated"])
        for config, own in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(own)
        vars(self._logs).update(state["logs"])
        epoch._results.clear()
        for options, values in state["results"]:
            path = options["metric_attribute"]
            value = module.get_submodule(path) if path else torch.zeros((), device=module.device)
            reduce = trainer.strategy.reduce
            epoch._results.log(value=value, batch_size=1, sync_dist_fn=reduce, **options)
            result = next(reversed(epoch._results.values()))
            vars(result).update(values)
            _move(result, module.device)


def _stored(result: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a logged name has added up in this epoch, with the options that it was logged with."""
    options = {name: getattr(result.meta, name) for name in _OPTIONS}
    names = [*_RESULT, *result._defaults]
    return options | {"reduce_fx": result.meta.reduce_fx.__name__}, {
        n: vars(result)[n] for n in names
    }

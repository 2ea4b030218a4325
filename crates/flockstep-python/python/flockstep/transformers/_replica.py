"""A worker's copy of the `Trainer`, as a `Workload`."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

import flockstep
from flockstep._adapters import callbacks, guards, plan
from flockstep._adapters.appends import Appends
from flockstep._adapters.baton import Baton
from flockstep._fit import result
from flockstep._worker import codec
from flockstep.transformers._refusals import STEP_HOOKS, Callbacks

_STATE = ["epoch", "global_step", "total_flos", "best_metric", "best_global_step"]
_SUMS = ["_tr_loss", "_total_loss_scalar", "_globalstep_last_logged"]
_TIMES = ("_runtime", "_per_second", "_preparation_time")
# Flockstep logs these itself.
_KNOWN = {"loss", "grad_norm", "learning_rate", "epoch"}


class Progress:
    """What a trainer keeps of its run, but for times and paths, on which replicas differ."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.has_stopped = trainer, False

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {name: getattr(trainer.state, name) for name in _STATE},
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "logs": list(map(timeless, trainer.state.log_history)),
            "control": dict(vars(trainer.control)),
            "has_stopped": self.has_stopped,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._trainer.state).update(state["state"], log_history=state["logs"])
        vars(self._trainer).update(state["sums"])
        vars(self._trainer.control).update(state["control"])
        self.has_stopped = state["has_stopped"]


class BestCheckpoint:
    def __init__(self, trainer: Any) -> None:
        self._state = trainer.state

    def state_dict(self) -> dict[str, Any]:
        return {"folder": self._state.best_model_checkpoint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state.best_model_checkpoint = state["folder"]


def kept(trainer: Any, given: list[Any]) -> dict[str, callbacks.Kept]:
    return {
        f"{number}.{type(callback).__name__}": callbacks.Kept(callback, trainer.model, STEP_HOOKS)
        for number, callback in enumerate(given)
    }


def own_attributes(trainer: Any) -> callbacks.Kept:
    """Those that a subclass adds, such as a list of a loss's parts that its `log` averages."""
    methods, found = callbacks.methods(trainer), vars(trainer)
    # Workers differ in what the loss sets, and in what is set from a clock.
    apart = [m for m in methods if m == "compute_loss" or callbacks.acts_alone(trainer, [m])]
    own = callbacks.assigned(trainer, methods) - callbacks.assigned(trainer, apart)
    storable = [name for name in own & found.keys() if codec.can_store(found[name])]
    return callbacks.Kept(trainer, trainer.model, only=storable)


def baton_of(trainer: Any, sorted_: Callbacks, run_dir: Path) -> Baton:
    carried: dict[str, Any] = {"best": BestCheckpoint(trainer), **kept(trainer, sorted_.on_one)}
    return Baton(run_dir, carried, trainer.model)


@dataclass
class Replica:
    trainer: Any
    callbacks: Callbacks
    run_dir: Path
    dataset: Any
    collate: Callable[[list[Any]], Any]
    steps_in_epoch: int
    replicas: int
    ignored_keys: list[str] | None
    _divides: bool | None = None

    def __call__(self, config: flockstep.Config) -> flockstep.Workload:
        trainer, args = self.trainer, self.trainer.args
        self._settle(config)
        self._progress = Progress(trainer)
        state: dict[str, Any] = kept(trainer, self.callbacks.on_replicas)
        state["trainer"] = own_attributes(trainer)
        for own in state.values():
            own.to(config.run.device)
        between_steps = callbacks.methods(trainer) - {"__init__", "compute_loss"}
        self._appends = Appends(trainer, "compute_loss", callbacks.names(trainer, between_steps))
        state["progress"] = self._progress
        # The trainer steps these itself, after each evaluation.
        by_metric = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        parts = state | {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler}
        return flockstep.Workload(
            model=trainer.model,
            optimizer=trainer.optimizer,
            lr_scheduler=None if by_metric else trainer.lr_scheduler,
            train=self.dataset,
            collate=self.collate,
            shuffle=args.train_sampling_strategy == "random",
            drop_last=args.dataloader_drop_last,
            loss=self._loss,
            clip_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            state=state | ({"schedule": trainer.lr_scheduler} if by_metric else {}),
            after_step=self._after_step,
            unfreezes=[trainer.model] if self._may_unfreeze() else [],
            should_stop=lambda: self._progress.has_stopped and "a callback stopped the training",
            export=lambda _, folder: result.save(folder, parts),
        )

    def _may_unfreeze(self) -> bool:
        named = (callbacks.names(callback, STEP_HOOKS) for callback in self.callbacks.on_replicas)
        return any(own & {"requires_grad", "requires_grad_"} for own in named)

    def _settle(self, config: flockstep.Config) -> None:
        """Makes the trainer a lone process's, on this worker's device."""
        trainer, args, device = self.trainer, self.trainer.args, config.run.device
        plan.leave_job()
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
        args.distributed_state = accelerate.PartialState(cpu=device.type == "cpu")
        vars(args).update(_setup_devices=device, _n_gpu=int(device.type != "cpu"))
        trainer.create_accelerator_and_postprocess()
        # It wraps the forward pass in autocast, or compiles it.
        trainer.model_wrapped = trainer.model
        self._forward = trainer.accelerator.prepare_model(
            trainer.model, device_placement=False, evaluation_mode=True
        )
        baton = baton_of(trainer, self.callbacks, self.run_dir)
        baton.optimizer = trainer.optimizer
        trainer._save_checkpoint = baton.wrap("a checkpoint", trainer._save_checkpoint)
        for callback in self.callbacks.on_one:
            for hook in callbacks.overridden(callback, STEP_HOOKS):
                vars(callback)[hook] = baton.wrap(hook, getattr(callback, hook))
        own = [*self.callbacks.on_replicas, *self.callbacks.on_one, _Reporter(baton)]
        trainer.callback_handler = transformers.trainer_callback.CallbackHandler(
            own, trainer.model, trainer.processing_class, trainer.optimizer, trainer.lr_scheduler
        )
        trainer.callback_handler.train_dataloader = trainer.get_train_dataloader()
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = True

    def _loss(self, _: Any, batch: Any) -> flockstep.Loss:
        """It weighs a batch as the trainer does."""
        trainer = self.trainer
        items = trainer._get_num_items_in_batch([batch], trainer.args.device)
        appended: list[Any] = []
        notes = float(trainer.floating_point_ops(batch)), appended
        is_summed = trainer.loss_is_scaled_for_ga
        if is_summed is None:
            is_summed = items is not None or trainer.compute_loss_func is not None
        divides = is_summed and items is not None and self._divides_by_items(batch, items)
        mean = self._compute(batch, items, appended)
        if is_summed and not divides:
            # The trainer trusts the model to divide by a step's items, and adds its losses up.
            mean = mean * self._batches_in_step()
        return flockstep.Loss(mean=mean, count=items if divides else 1, notes=notes)

    def _compute(self, batch: Any, items: Tensor | None, appended: list[Any]) -> Any:
        trainer = self.trainer
        with self._appends.undone(appended), trainer.compute_loss_context_manager():
            inputs = trainer._prepare_inputs(batch)
            return trainer.compute_loss(self._forward, inputs, num_items_in_batch=items)

    def _divides_by_items(self, batch: Any, items: Tensor) -> bool:
        """Every worker finds that out on the run's first batch."""
        if self._divides is None:
            losses = []
            for count in (items + 1, 2 * (items + 1)):
                with torch.random.fork_rng([items.device] if items.is_cuda else []):
                    losses.append(self._compute(batch, count, []).item())
            self._divides = losses[0] == 0 or not math.isclose(*losses, rel_tol=0.01)
        return self._divides

    def _batches_in_step(self) -> int:
        args, done = self.trainer.args, (flockstep.context().step - 1) % self.steps_in_epoch
        full: int = args.gradient_accumulation_steps * self.replicas
        batches: int = math.ceil(len(self.dataset) / args.per_device_train_batch_size)
        return min(full, batches - done * full)

    def _epochs(self, steps: int) -> float:
        """The trainer counts them in one device's batches."""
        args, (whole, rest) = self.trainer.args, divmod(steps, self.steps_in_epoch)
        batches: int = math.ceil(
            len(self.dataset) / args.per_device_train_batch_size / self.replicas
        )
        accumulation: int = args.gradient_accumulation_steps
        return whole + rest * accumulation / min(batches, self.steps_in_epoch * accumulation)

    def _after_step(self, _: Any, step: int) -> None:
        trainer, update = self.trainer, flockstep.context().update
        assert update is not None, "this is after_step"
        trainer._tr_loss += update.loss
        for flos, appended in update.notes:
            trainer.state.total_flos += flos
            self._appends.play_back(appended, trainer.args.device)
        # A step in which nothing counts makes no update, and is caught up with.
        while trainer.state.global_step < step and not self._progress.has_stopped:
            with guards.same_data(self.dataset, trainer.train_dataset, self.collate):
                self._end_step(update)
        if not trainer.model.training:
            trainer.model.train()
            getattr(trainer.optimizer, "train", lambda: None)()

    def _end_step(self, update: flockstep.Update) -> None:
        trainer, state = self.trainer, self.trainer.state

        def tell(hook: str) -> None:
            handler = trainer.callback_handler
            trainer.control = getattr(handler, hook)(trainer.args, state, trainer.control)

        def log_evaluate_and_save() -> None:
            arguments = trainer._tr_loss, update.grad_norm, trainer.model, None, int(state.epoch)
            trainer._maybe_log_save_evaluate(
                *arguments, self.ignored_keys, time.time(), learning_rate=update.rate
            )

        tell("on_optimizer_step")
        state.global_step += 1
        state.epoch = self._epochs(state.global_step)
        tell("on_step_end")
        log_evaluate_and_save()
        ends_epoch = state.global_step % self.steps_in_epoch == 0
        if ends_epoch or trainer.control.should_training_stop:
            tell("on_epoch_end")
            log_evaluate_and_save()
        if trainer.control.should_training_stop:
            self._progress.has_stopped = state.global_step < state.max_steps
            trainer.control = transformers.TrainerControl()
            return
        if ends_epoch:
            tell("on_epoch_begin")
        tell("on_step_begin")


def timeless(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not name.endswith(_TIMES)}


class _Reporter(transformers.TrainerCallback):
    """Tells the caller's loggers, and Flockstep's own journal."""

    def __init__(self, baton: Baton) -> None:
        self._baton = baton

    def on_log(self, _args: Any, state: Any, _control: Any, logs: Any, **_: Any) -> None:
        self._send("on_log", state, logs=logs)
        own = {k: v for k, v in _numbers(logs).items() if not k.startswith("eval_")}
        flockstep.log({name: value for name, value in own.items() if name not in _KNOWN})

    def on_evaluate(self, _args: Any, state: Any, _control: Any, metrics: Any, **_: Any) -> None:
        self._send("on_evaluate", state, metrics=metrics)
        own = {k.removeprefix("eval_"): v for k, v in _numbers(metrics).items() if k != "epoch"}
        flockstep.log(own, evaluation=True)

    def on_save(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        self._send("on_save", state)

    def _send(self, hook: str, state: Any, **arguments: Any) -> None:
        self._baton.send("Trainer.log", hook, {n: getattr(state, n) for n in _STATE}, arguments)


def _numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    return {k: v for k, v in timeless(logs).items() if isinstance(v, int | float)}

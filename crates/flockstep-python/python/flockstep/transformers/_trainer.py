"""The caller's `Trainer`: it does what comes before and after the steps, and feeds the loggers."""

import copy
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import CallbackHandler, PrinterCallback
from transformers.trainer_utils import get_last_checkpoint

from flockstep._adapters.plan import Plan
from flockstep._errors import UsageError
from flockstep._fit import result
from flockstep.transformers import _refusals, _replica

# What belongs to the caller's process, and each worker makes for itself.
_LOCAL = ["accelerator", "gather_function", "callback_handler", "_eval_dataloaders", "_plan"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose `train` survives the death of a worker.

    `flockstep=` takes the flags of `flockstep run`, such as `{"workers": 2}`, and `replicas`.
    """

    control: Any
    _created_lr_scheduler: bool
    _for_workers: dict[str, Any] | None = None

    def __init__(
        self, *args: Any, flockstep: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._flockstep = dict(flockstep or {})
        for given in (*args, kwargs.get("args")):
            if isinstance(given, transformers.TrainingArguments):
                _refusals.check_arguments(given)
        super().__init__(*args, **kwargs)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        args = self.args
        if trial is not None:
            raise UsageError("Flockstep cannot honour trial=: make a Trainer for each trial")
        _refusals.check(self)
        defaults = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "device": "cpu" if args.use_cpu else None,
            "deterministic": "strict" if args.full_determinism else None,
        }
        output, resume = Path(args.output_dir), resume_from_checkpoint
        self._plan = Plan(output, self._flockstep, defaults, resume=bool(resume))
        last = get_last_checkpoint(output) if output.is_dir() else None
        is_last = resume is True or (last and Path(str(resume)).resolve() == Path(last).resolve())
        if resume and not (is_last and self._plan.is_resumed):
            raise UsageError(
                f"Flockstep cannot honour resume_from_checkpoint={resume!r}: it resumes only its "
                f"own latest run in {output}. To start from other weights, use from_pretrained"
            )
        return super().train(ignore_keys_for_eval=ignore_keys_for_eval)

    def _inner_training_loop(self, *_: Any, ignore_keys_for_eval: Any = None, **__: Any) -> Any:
        args, plan, handler = self.args, self._plan, self.callback_handler
        loader = self.get_train_dataloader()
        batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
        in_epoch = plan.steps_in_epoch(
            len(loader.dataset), batch, accumulation, drop_last=args.dataloader_drop_last
        )
        steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_epoch)
        )
        everyone = handler.callbacks
        # Flockstep shows the progress.
        handler.callbacks = [PrinterCallback() if _is_bar(one) else one for one in everyone]
        try:
            sorted_ = _refusals.Callbacks.of(handler.callbacks)
            started = self._begin(steps, in_epoch, loader, ignore_keys_for_eval)
            replica = _replica.Replica(
                self,
                _refusals.Callbacks([], sorted_.on_replicas, sorted_.on_one),
                plan.open(),
                loader.dataset,
                loader.collate_fn,
                in_epoch,
                plan.replicas,
                ignore_keys_for_eval,
            )
            self._for_workers = self._copy_for_workers()
            self._run(replica, sorted_)
            samples = len(loader.dataset) * steps / in_epoch
            return self._finalize_training(None, samples, started)
        finally:
            handler.callbacks, self._for_workers = everyone, None

    def __getstate__(self) -> dict[str, Any]:
        """During `train` it is pickled for the workers, and so is a callback's reference to it."""
        return self._for_workers or self.__dict__

    def _begin(self, steps: int, in_epoch: int, loader: Any, ignored_keys: Any) -> float:
        args, handler = self.args, self.callback_handler
        self._init_training_state(steps, in_epoch, math.ceil(steps / in_epoch), None, None)
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        self.create_optimizer()
        self.create_scheduler(num_training_steps=steps)
        handler.model, handler.train_dataloader = self.model, loader
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0), 0.0
        self._globalstep_last_logged = self._initial_global_step = 0
        started = time.time()
        self.control = handler.on_train_begin(args, self.state, self.control)
        if args.eval_on_start and not self._plan.is_resumed:
            self._evaluate(None, ignored_keys, skip_scheduler=True)
        self.model.train()
        self.control = handler.on_epoch_begin(args, self.state, self.control)
        self.control = handler.on_step_begin(args, self.state, self.control)
        return started

    def _copy_for_workers(self) -> dict[str, Any]:
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.accelerator._models.clear()
        args = copy.copy(self.args)
        args.distributed_state, args.hub_token = None, None
        return {name: own for name, own in vars(self).items() if name not in _LOCAL} | {
            "args": args
        }

    def _run(self, replica: _replica.Replica, sorted_: _refusals.Callbacks) -> None:
        args, plan, state = self.args, self._plan, self.state
        baton = _replica.baton_of(self, sorted_, replica.run_dir)
        # The model here is not the one that is training, so the loggers are not given it.
        flow = transformers.DefaultFlowCallback()
        loggers = CallbackHandler(
            [flow, *sorted_.in_caller], None, self.processing_class, None, None
        )

        def feed_loggers(event: Mapping[str, Any]) -> None:
            for hook, progress, arguments in baton.receive():
                state.__dict__.update(progress)
                if hook == "on_log":
                    state.log_history.append(arguments["logs"] | {"step": state.global_step})
                loggers.call_event(hook, args, state, transformers.TrainerControl(), **arguments)

        # The workers need the device's memory.
        self.model.to("cpu")
        torch.cuda.empty_cache()
        try:
            plan.train(
                replica,
                feed_loggers,
                steps=state.max_steps,
                batch=args.per_device_train_batch_size,
                accumulation=args.gradient_accumulation_steps,
                loader_workers=args.dataloader_num_workers,
                arguments={name: getattr(args, name) for name in _refusals.DECISIVE},
            )
        finally:
            self._move_model_to_device(self.model, args.device)
        feed_loggers({})
        timed = {
            (logs["step"], *sorted(_replica.timeless(logs))): logs for logs in state.log_history
        }
        parts: dict[str, Any] = _replica.kept(self, sorted_.on_replicas)
        parts["trainer"] = _replica.own_attributes(self)
        parts |= {"optimizer": self.optimizer, "schedule": self.lr_scheduler}
        result.load(replica.run_dir, parts | {"progress": _replica.Progress(self)})
        result.load_weights(self.model, replica.run_dir)
        state.log_history = [
            timed.get((logs["step"], *sorted(logs)), logs) for logs in state.log_history
        ]


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, in the same way."""


def _is_bar(callback: Any) -> bool:
    return type(callback).__name__ in ("ProgressCallback", "NotebookProgressCallback")

"""What a `Trainer`, its module, its callbacks and its data may be."""

import inspect
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch import callbacks as theirs
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from flockstep._adapters import callbacks
from flockstep._errors import UsageError

# Any other, such as one of a later version, must be as it is by default.
_HONOURED = """accelerator devices num_nodes logger callbacks fast_dev_run max_epochs min_epochs
max_steps min_steps limit_val_batches limit_test_batches limit_predict_batches log_every_n_steps
check_val_every_n_epoch num_sanity_val_steps enable_checkpointing enable_progress_bar deterministic
enable_model_summary accumulate_grad_batches gradient_clip_val gradient_clip_algorithm
inference_mode default_root_dir enable_autolog_hparams""".split()

_BATCH_HOOKS = ["on_train_batch_start", "on_train_batch_end"]
STEP_HOOKS = [*_BATCH_HOOKS, "on_train_epoch_start", "on_train_epoch_end"]
STEP_HOOKS += [name for name in vars(theirs.Callback) if name.startswith("on_validation_")]
_REFUSED_HOOKS = """on_before_backward backward on_after_backward on_before_optimizer_step
optimizer_step on_before_zero_grad optimizer_zero_grad configure_gradient_clipping""".split()

DISPLAYS = (theirs.ProgressBar, theirs.ModelSummary)
_KNOWN = (
    theirs.Checkpoint,
    theirs.EarlyStopping,
    theirs.LearningRateMonitor,
    theirs.LambdaCallback,
    theirs.WeightAveraging,
    *DISPLAYS,
)


def check_arguments(given: Mapping[str, Any]) -> None:
    usual = inspect.signature(lightning.Trainer.__init__).parameters
    for name, value in given.items():
        is_usual = name not in usual or name in _HONOURED or value == usual[name].default
        if not is_usual and not _can_honour(name, value):
            raise UsageError(f"Flockstep cannot honour {name}={value!r}")


def _can_honour(name: str, value: Any) -> bool:
    match name:
        case "strategy":
            return type(value) is DDPStrategy or str(value).startswith("ddp")
        case "precision":
            return str(value) in ("32", "32-true", "bf16", "bf16-mixed")
        case "val_check_interval":
            return isinstance(value, int | float)
        case "limit_train_batches":
            return isinstance(value, float) and value == 1
    return name in ("benchmark", "plugins", "profiler") and not value


def check_module(trainer: Any) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise UsageError(
            "Flockstep cannot honour automatic_optimization=False. For optimizers that take "
            "turns, write a flockstep.Workload with flockstep.Turns"
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise UsageError("Flockstep cannot honour a training_step that takes dataloader_iter")
    for callback in trainer.callbacks:
        own = callbacks.own_classes(callback)
        bases = [kind for kind in type(callback).__mro__ if kind not in own]
        if bases[0] is not theirs.Callback and not issubclass(bases[0], _KNOWN):
            raise UsageError(f"Flockstep cannot honour the callback {bases[0].__name__}")
        if acts_alone(callback) and "should_stop" in callbacks.assigned(callback, STEP_HOOKS):
            raise UsageError(
                f"the callback {type(callback).__name__} stops the run, and also asks for the time "
                "or for which process it is in, on which the workers would not agree"
            )
    for owner in [module, *(one for one in trainer.callbacks if not isinstance(one, DISPLAYS))]:
        _check_hooks(owner, trainer.accumulate_grad_batches, first=1 if owner is module else 3)


def _check_hooks(owner: Any, accumulation: int, *, first: int) -> None:
    """`first` is the position of a hook's first argument that is about the batch."""
    name = type(owner).__name__
    for hook in callbacks.overridden(owner, _REFUSED_HOOKS):
        raise UsageError(f"Flockstep cannot honour {name}.{hook}, as it makes each step itself")
    for hook in callbacks.overridden(owner, _BATCH_HOOKS):
        if accumulation > 1:
            raise UsageError(
                f"Flockstep cannot honour {name}.{hook} with accumulate_grad_batches, as it calls "
                "that hook once for a whole step"
            )
        if callbacks.reads_argument(owner, hook, first + hook.endswith("end")):
            raise UsageError(
                f"Flockstep cannot honour {name}.{hook}, which uses its batch: a step's batches "
                "are on several workers. Use the batch in training_step"
            )


def acts_alone(callback: Any) -> bool:
    """Whether each of its calls is made by one replica, and not by all."""
    return isinstance(callback, theirs.Checkpoint) or callbacks.acts_alone(callback, STEP_HOOKS)


def check_loader(loader: Any) -> None:
    def refuse(what: str) -> UsageError:
        return UsageError(
            f"Flockstep cannot honour a train_dataloader {what}. It takes one DataLoader over a "
            "map-style dataset, with a batch_size, shuffled or not"
        )

    # A subclass may choose the `collate_fn`, as those for graphs do.
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise refuse(f"that is a {type(loader).__name__}")
    sampler, batches = loader.sampler, loader.batch_sampler
    if type(batches) is not BatchSampler or loader.batch_size is None:
        raise refuse("with a batch_sampler, or no batch_size")
    is_whole = type(sampler) is RandomSampler and not sampler.replacement
    if not (is_whole or type(sampler) is SequentialSampler):
        raise refuse(f"over a {type(loader.dataset).__name__} with a {type(sampler).__name__}")
    if isinstance(sampler, RandomSampler) and len(sampler) != len(sampler.data_source):
        raise refuse("whose sampler leaves samples out")
    if loader.worker_init_fn is not None:
        raise refuse("with a worker_init_fn (it seeds the generators for each batch itself)")

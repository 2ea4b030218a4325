"""What a `Trainer` may be given, and where each of its callbacks runs."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import transformers
from torch.utils.data import IterableDataset

from flockstep._adapters import callbacks
from flockstep._errors import UsageError

DECISIVE = """learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args
weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules label_smoothing_factor bf16
tf32 neftune_noise_alpha torch_compile torch_compile_backend torch_compile_mode""".split()
"""The arguments that a resume must repeat, beyond those that Flockstep records by itself."""

# Any other, such as one of a later version, must be as it is by default.
_HONOURED = """output_dir per_device_train_batch_size num_train_epochs max_steps max_grad_norm
gradient_accumulation_steps activation_checkpointing activation_checkpointing_kwargs use_cache
gradient_checkpointing gradient_checkpointing_kwargs bf16_full_eval fp16_full_eval seed data_seed
logging_strategy logging_steps logging_first_step logging_nan_inf_filter log_level disable_tqdm
log_level_replica log_on_each_node report_to run_name project trackio_space_id trackio_bucket_id
trackio_static_space_id eval_strategy eval_steps eval_delay per_device_eval_batch_size
prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object batch_eval_metrics
eval_accumulation_steps include_for_metrics save_only_model save_strategy save_steps label_names
save_total_limit load_best_model_at_end metric_for_best_model greater_is_better full_determinism
restore_callback_states_from_checkpoint use_cpu dataloader_drop_last dataloader_num_workers
dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order
dataloader_multiprocessing_context remove_unused_columns length_column_name do_train do_eval
do_predict resume_from_checkpoint local_rank hub_token hub_private_repo hub_model_id hub_strategy
hub_always_push hub_revision ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
ddp_static_graph ddp_backend ddp_timeout predict_with_generate generation_max_length
generation_num_beams generation_config""".split()

_ADVICE = {
    "fp16": "use bf16",
    "push_to_hub": "call push_to_hub on the model after train()",
    "enable_jit_checkpoint": "Flockstep always saves when it is signalled",
    "train_sampling_strategy": 'use "random" or "sequential"',
}
_METHODS = """training_step get_train_dataloader get_resumed_dataloader get_batch_samples
_get_train_sampler _get_dataloader _inner_training_loop _run_epoch _prepare_for_training _wrap_model
_clip_grad_norm set_initial_training_values""".split()

STEP_HOOKS = """on_epoch_begin on_epoch_end on_step_begin on_step_end on_optimizer_step on_evaluate
on_prediction_step on_save on_log""".split()
_REFUSED_HOOKS = ["on_substep_end", "on_pre_optimizer_step"]
_CONTROLS = {"should_training_stop", "should_evaluate", "should_log", "should_save"}


def check_arguments(args: Any) -> None:
    for name, value in _unusual(args).items():
        advice = f": {_ADVICE[name]}" if name in _ADVICE else ""
        raise UsageError(f"Flockstep cannot honour {name}={value!r}{advice}")


def check(trainer: Any) -> None:
    check_arguments(trainer.args)
    for method in callbacks.overridden(trainer, _METHODS):
        raise UsageError(
            f"Flockstep cannot honour {type(trainer).__name__}.{method}, as it draws the batches "
            "and makes the steps itself. It does call compute_loss"
        )
    data = trainer.train_dataset
    if data is not None and (isinstance(data, IterableDataset) or not hasattr(data, "__len__")):
        raise UsageError(f"train_dataset is a {type(data).__name__}: use a map-style dataset")
    if trainer.is_model_parallel or getattr(trainer.model, "is_quantized", False):
        raise UsageError("Flockstep cannot train a model with a device_map or quantized weights")


def _unusual(args: Any) -> dict[str, Any]:
    usual = {f.name: f.default for f in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    usual["accelerator_config"] = type(args.accelerator_config)()
    # It is filled in, and means nothing without `fsdp`.
    del usual["fsdp_config"]
    values = {n: getattr(args, n, usual[n]) for n in usual if n not in DECISIVE + _HONOURED}
    if values["train_sampling_strategy"] == "sequential":
        del values["train_sampling_strategy"]
    return {n: value for n, value in values.items() if value != usual[n] and (value or usual[n])}


@dataclass
class Callbacks:
    in_caller: list[Any] = field(default_factory=list)
    """Loggers, which are sent what has happened."""
    on_replicas: list[Any] = field(default_factory=list)
    """Each replica has its own, whose attributes are part of the run's state."""
    on_one: list[Any] = field(default_factory=list)
    """Each call is made by one replica."""

    @classmethod
    def of(cls, given: list[Any]) -> "Callbacks":
        sorted_ = cls()
        for callback in given:
            sorted_._place_of(callback).append(callback)
        return sorted_

    def _place_of(self, callback: Any) -> list[Any]:
        name, hooks = type(callback).__name__, callbacks.overridden(callback, STEP_HOOKS)
        named = callbacks.names(callback, hooks)
        refused = callbacks.overridden(callback, _REFUSED_HOOKS)
        for hook in [*refused, *named & {"should_epoch_stop"}]:
            raise UsageError(f"Flockstep cannot honour {hook} in the callback {name}")
        needs_replica = "model" in named or bool(callbacks.assigned(callback, hooks) & _CONTROLS)
        if any(
            c.__module__.startswith("transformers.integrations") for c in type(callback).__mro__
        ):
            if needs_replica or set(hooks) - {"on_log", "on_evaluate", "on_save"}:
                raise UsageError(
                    f"the callback {name} is a logger, which runs apart from the model: move its "
                    f"{' and '.join(hooks)} to a callback of their own"
                )
            return self.in_caller
        if isinstance(
            callback, transformers.DefaultFlowCallback | transformers.EarlyStoppingCallback
        ):
            return self.on_replicas
        if set(hooks) <= {"on_log"} and not needs_replica:
            return self.in_caller
        if not callbacks.acts_alone(callback, hooks):
            return self.on_replicas
        if callbacks.assigned(callback, hooks) & _CONTROLS:
            raise UsageError(
                f"the callback {name} steers the run, and also asks for the time or for which "
                "process it is in, on which the workers would not agree"
            )
        return self.on_one

"""`flockstep.transformers.Trainer`, with a tiny model."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback, TrainingArguments

import flockstep
from cluster import assert_one_worker_was_replaced, kill_this_worker_once
from flockstep.transformers import Trainer

pytestmark = pytest.mark.usefixtures("as_a_user")


def make(kind, folder, *, callbacks=(), given=None, **arguments):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=20, intermediate_size=16, **sizes, **dropouts)
    rows = [{"input_ids": torch.randint(20, [6]), "labels": n % 2, "id": n} for n in range(44)]
    usual = {
        "use_cpu": True,
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "sequential",
        "learning_rate": 0.01,
        "logging_steps": 3,
    }
    return kind(
        transformers.BertForSequenceClassification(config),
        TrainingArguments(folder, **usual | arguments),
        train_dataset=rows[:24],
        eval_dataset=rows[24:],
        callbacks=list(callbacks),
        **given or {},
    )


def assert_alike(ours, theirs, tolerance=1e-4):
    found, expected = ours.model.state_dict(), theirs.model.state_dict()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def callbacks_of_each_kind(file):
    class Scores(TrainerCallback):
        def __init__(self):
            self.steps = []

        def on_evaluate(self, args, state, control, **_):
            self.steps.append(state.global_step)

    class Writer(TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **_):
            if state.global_step == 6 and "ours" in file.name:
                kill_this_worker_once()
            if state.is_world_process_zero:
                with open(file, "a") as lines:
                    print(state.global_step, f"{model.classifier.bias[0]:.3f}", file=lines)

    class Logger(TrainerCallback):
        def __init__(self):
            self.rates = []

        def on_log(self, args, state, control, logs, **_):
            self.rates.append((state.global_step, logs.get("learning_rate")))

    return [Scores(), Writer(), Logger(), EarlyStoppingCallback(3)]


def test_callbacks_a_plateau_early_stopping_and_the_best_model_are_as_in_the_original():
    arguments = {
        "num_train_epochs": 40,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 1},
        "gradient_accumulation_steps": 2,
    }
    own, others = (callbacks_of_each_kind(Path(n).absolute()) for n in ("ours.txt", "theirs.txt"))
    cluster = {"flockstep": {"workers": 2, "min_workers": 2, "replicas": 1}}
    ours = make(Trainer, "ours", callbacks=own, given=cluster, **arguments)
    theirs = make(transformers.Trainer, "theirs", callbacks=others, **arguments)
    found, expected = ours.train(), theirs.train()

    assert_one_worker_was_replaced(Path("ours/flockstep/run-1"))
    assert found.global_step == expected.global_step < 120
    assert found.training_loss == pytest.approx(expected.training_loss, rel=1e-4)
    assert_alike(ours, theirs)
    assert (own[0].steps, own[2].rates) == (others[0].steps, others[2].rates)
    assert len({rate for _, rate in own[2].rates if rate}) > 1
    assert Path("ours.txt").read_text() == Path("theirs.txt").read_text()
    [mine, usual] = [
        sorted(p.name for p in Path(n).glob("checkpoint-*")) for n in ("ours", "theirs")
    ]
    assert mine == usual
    assert (
        Path(ours.state.best_model_checkpoint).name == Path(theirs.state.best_model_checkpoint).name
    )
    assert [sorted(row) for row in ours.state.log_history] == list(
        map(sorted, theirs.state.log_history)
    )
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.state.best_metric, rel=1e-4)


def test_flags_from_the_start_of_a_step_a_losss_parts_and_a_callback_that_holds_its_trainer():
    def run(base, folder, **given):
        class Averaging(base):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.parts = []

            def compute_loss(self, model, inputs, return_outputs=False, **_):
                outputs = model(**inputs)
                if model.training:
                    self.parts.append(outputs.loss.item())
                return (outputs.loss, outputs) if return_outputs else outputs.loss

            def log(self, logs, *args):
                super().log(logs | {"parts": len(self.parts)}, *args)
                self.parts.clear()

        class Steering(TrainerCallback):
            def on_step_begin(self, args, state, control, train_dataloader, **_):
                control.should_evaluate = state.global_step in (1, len(train_dataloader))

            def on_epoch_end(self, args, state, control, **_):
                trainer.evaluate(trainer.train_dataset, metric_key_prefix="seen")

        logged = []

        class Logger(TrainerCallback):
            def on_log(self, args, state, control, logs, **_):
                logged.append((state.global_step, logs["parts"], "seen_loss" in logs))

        own = [Steering(), Logger()]
        trainer = make(Averaging, folder, callbacks=own, given=given, gradient_accumulation_steps=2)
        trainer.train()
        return trainer, logged

    cluster = {"workers": 2, "min_workers": 2, "replicas": 1, "accumulate": 1}
    ours, found = run(Trainer, "ours", flockstep=cluster)
    theirs, expected = run(transformers.Trainer, "theirs")
    assert found == expected
    assert (2, 4, False) in found
    assert_alike(ours, theirs)


def test_bf16_label_smoothing_and_a_subclass_with_its_own_loss():
    def doubling(base):
        class Doubling(base):
            def compute_loss(self, model, inputs, **options):
                return (1 + self.state.global_step) * super().compute_loss(model, inputs, **options)

        return Doubling

    arguments = {"bf16": True, "label_smoothing_factor": 0.1, "max_steps": 4, "optim": "sgd"}
    ours = make(doubling(Trainer), "ours", **arguments)
    theirs = make(doubling(transformers.Trainer), "theirs", **arguments)
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert_alike(ours, theirs, 1e-6)


def test_a_resume_keeps_its_replicas_and_its_arguments_and_any_other_launch_starts_afresh():
    def train(folder, steps, resume=None, workers=1, **arguments):
        arguments |= {"lr_scheduler_type": "constant", "max_steps": steps}
        trainer = make(Trainer, folder, given={"flockstep": {"workers": workers}}, **arguments)
        trainer.train(resume)
        return trainer

    train("out", 2, workers=2)
    resumed = train("out", 6, "out/checkpoint-2")
    with pytest.raises(flockstep.UsageError, match=r"learning_rate is 0\.5"):
        train("out", 7, True, learning_rate=0.5)
    assert_alike(resumed, train("out", 6, workers=2), 0)
    runs = sorted(Path("out/flockstep").iterdir())
    revisions = [json.loads((run / "run.json").read_text())["revisions"] for run in runs]
    assert [[one["set.replicas"] for one in own] for own in revisions] == [["2"], ["2"]]


class OwnStep(Trainer):
    def training_step(self, *arguments):
        return super().training_step(*arguments)


class BeforeTheOptimizer(TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        pass


class Deadline(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        import time

        control.should_training_stop = time.time() > 0


REFUSALS = {
    "auto_find_batch_size=True": lambda: make(Trainer, "out", auto_find_batch_size=True),
    "push_to_hub=True": lambda: make(Trainer, "out", push_to_hub=True),
    "average_tokens_across_devices=False": lambda: make(
        Trainer, "out", average_tokens_across_devices=False
    ),
    "train_sampling_strategy": lambda: make(
        Trainer, "out", train_sampling_strategy="group_by_length"
    ),
    "OwnStep.training_step": lambda: make(OwnStep, "out"),
    "on_pre_optimizer_step in the callback": lambda: make(
        Trainer, "out", callbacks=[BeforeTheOptimizer]
    ),
    "Deadline steers the run": lambda: make(Trainer, "out", callbacks=[Deadline]),
    "steps cannot be set here": lambda: make(Trainer, "out", given={"flockstep": {"steps": 1}}),
    "replicas is 0": lambda: make(Trainer, "out", given={"flockstep": {"replicas": 0}}),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_honoured_is_refused_by_name_before_any_run(words):
    with pytest.raises(flockstep.UsageError, match=words):
        REFUSALS[words]().train()
    assert not Path("out/flockstep").exists()


def test_a_checkpoint_that_is_not_of_its_own_run_is_refused():
    make(transformers.Trainer, "out", max_steps=1).train()
    with pytest.raises(flockstep.UsageError, match="resume_from_checkpoint"):
        make(Trainer, "out").train("out/checkpoint-1")

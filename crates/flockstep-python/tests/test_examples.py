"""Scripts for Hugging Face's trainer and for Lightning's, with only their import changed."""

import csv
import json
import random
import runpy

import peft
import pytest
import torch
import transformers

from cluster import ROOT, Script

WORDS = ["good fine lovely warm bright kind".split(), "bad cold grim dull harsh poor".split()]
TRAINER = (
    "--output_dir out --use_cpu --per_device_train_batch_size 2 --gradient_accumulation_steps 2 "
    "--warmup_steps 2 --weight_decay 0.1 --logging_steps 2 --num_train_epochs 2"
)
# For each script: its arguments, and those that make its batches and its dropout repeat.
SCRIPTS = {
    "trainer_classifier": (
        f"{TRAINER} --data ../rows.csv --eval_strategy epoch --save_strategy epoch "
        "--load_best_model_at_end --metric_for_best_model loss --save_total_limit 1",
        "--dropout 0 --train_sampling_strategy sequential",
    ),
    "trainer_lora": (
        f"{TRAINER} --text ../text.txt --learning_rate 1e-3 --gradient_checkpointing",
        "--dropout 0 --train_sampling_strategy sequential",
    ),
    "lightning_shapes": ("--epochs 3 --samples 2000", "--dropout 0 --no-shuffle"),
}
IMPORTS = ["from flockstep.transformers import Trainer", "from flockstep.lightning import Trainer"]


@pytest.fixture(autouse=True)
def _data(tmp_path):
    draw = random.Random(0)
    rows = [(" ".join(draw.choices(WORDS[n % 2], k=draw.randint(2, 9))), n % 2) for n in range(38)]
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    (tmp_path / "text.txt").write_text("\n\n".join(text for text, _ in rows[:30]))


def start(folder, name, arguments, *, original=False, launcher="", **settings):
    code = (ROOT / f"examples/pytorch/{name}.py").read_text()
    [line] = [
        line for line in code.splitlines() if "flockstep" in line and "import" in line.split()
    ]
    assert line in IMPORTS
    folder.mkdir()
    (folder / "train.py").write_text(
        code.replace(line, line.replace("flockstep.", "")) if original else code
    )
    return Script(folder, f"{launcher} train.py {SCRIPTS[name][0]} {arguments}", **settings)


def load(folder, name):
    """The model, as its own library loads what the script has written."""
    if name == "trainer_classifier":
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder / "out")
    if name == "trainer_lora":
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder / "out")
    [last] = folder.glob("lightning_logs/version_0/checkpoints/last.ckpt")
    return runpy.run_path(str(folder / "train.py"))["Classifier"].load_from_checkpoint(last)


def logs(folder, name):
    if name == "lightning_shapes":
        with (folder / "lightning_logs/version_0/metrics.csv").open() as file:
            return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    [state] = folder.glob("out/checkpoint-*/trainer_state.json")
    rows = json.loads(state.read_text())["log_history"]
    timed = ("runtime", "second", "time")
    return [{key: value for key, value in row.items() if not key.endswith(timed)} for row in rows]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_ends_with_the_weights_and_the_logs_of_the_original_trainer(tmp_path, name):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    with start(theirs, name, SCRIPTS[name][1], original=True) as script:
        script.finish()
    with start(ours, name, SCRIPTS[name][1], workers=1) as script:
        assert "x 1 replicas" in script.finish().output
    expected, found = load(theirs, name).state_dict(), load(ours, name).state_dict()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert len(logs(theirs, name)) > 5
    assert logs(ours, name) == [
        pytest.approx(row, rel=1e-2, abs=1e-4) for row in logs(theirs, name)
    ]


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_dropout_one_worker_and_three_with_a_kill_have_one_digest(tmp_path, name):
    with start(tmp_path / "one", name, "", workers=1, replicas=3) as one:
        assert one.finish().summary["reproducible"]
    with start(tmp_path / "three", name, "", workers=3, min_workers=3) as three:
        three.kill_a_worker(after=1).finish()
    assert three.summary["digest"] == one.summary["digest"]
    assert three.events("transfer_started")
    assert (len(three.events("worker_left")), three.events("replica_diverged")) == (1, [])
    assert logs(three.folder, name) == logs(one.folder, name)


@pytest.mark.parametrize("name", ["trainer_classifier", "lightning_shapes"])
def test_under_torchrun_each_process_keeps_a_worker(tmp_path, name):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with start(tmp_path / "job", name, "", launcher=torchrun) as job:
        assert "x 2 replicas" in job.finish().output
    assert job.events("step_committed", workers=2)
    load(job.folder, name)

"""Times one round of an example on two workers, beside the original trainer under torchrun.

    adapters.py FLOCKSTEP EXAMPLE

It prints each side's steps a second. The sides take turns, as in `train.py`.
"""

import contextlib
import json
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import train

EXAMPLES = train.HERE.parents[1] / "examples/pytorch"
TURNS = 10
WORDS = "the a rain river stone quiet long bright we they came left under over again".split()
TRAINER = "--output_dir out --use_cpu --max_steps 1000000 --save_strategy no --disable_tqdm true"
TRAINER += " --ddp_backend gloo --ddp_find_unused_parameters false"
ARGUMENTS = {
    "trainer_classifier": f"{TRAINER} --data {{}}/rows.csv",
    "trainer_lora": f"{TRAINER} --text {{}}/text.txt --per_device_train_batch_size 4",
    "lightning_shapes": "--devices 2 --epochs 100000 --patience 100000",
}


def write_data(folder: Path) -> None:
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(16, 48))) for _ in range(2000)]
    (folder / "text.txt").write_text("\n\n".join(texts))
    rows = (f"{text},{number % 2}" for number, text in enumerate(texts))
    (folder / "rows.csv").write_text("\n".join(["text,label", *rows]))


def main(binary: str, example: str) -> None:
    with contextlib.ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_data(data)
        # Ours is silent for the other's turns. Neither draws a bar.
        settings = {"RUN_DIR": ".", "WORKERS": "2", "MIN_WORKERS": "2", "HEARTBEAT_TIMEOUT": "5m"}
        os.environ.update({f"FLOCKSTEP_{name}": value for name, value in settings.items()})
        os.environ.update(PL_TRAINER_ENABLE_PROGRESS_BAR="0", CUDA_VISIBLE_DEVICES="")
        os.environ.update(HF_DATASETS_CACHE=str(data), HF_UPDATE_DOWNLOAD_COUNTS="0")
        os.environ["PATH"] = os.pathsep.join([str(Path(binary).parent), os.environ["PATH"]])
        script = [str(EXAMPLES / f"{example}.py"), *ARGUMENTS[example].format(data).split()]
        lines = {
            "original": train.torchrun(2, "adapters_original.py", *script),
            "ours": [sys.executable, *(w for w in script if w not in ("--ddp_backend", "gloo"))],
        }
        jobs = {}
        for side, line in lines.items():
            jobs[side] = stack.enter_context(train.launch(line, peer=side == "original"))
            jobs[side].steps(train.WARM_UP_STEPS, 0, 0.0)
            jobs[side].signal(signal.SIGSTOP)
        steps: dict[str, list[float]] = {side: [] for side in jobs}
        for _ in range(TURNS):
            for side, job in jobs.items():
                steps[side] += job.take_turn()
    print(json.dumps({side: len(seconds) / sum(seconds) for side, seconds in steps.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])

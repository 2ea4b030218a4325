"""Times one round of a lone worker beside plain loops on one device, and prints one JSON object.

    gpu.py FLOCKSTEP MODEL DEVICE

It has the median seconds of a step for each side. All start at once, and then take turns.
"""

import contextlib
import json
import signal
import statistics
import sys
from collections.abc import Iterator

import train

MICRO_BATCHES, TURNS = 8, 3
# A job waits for the others to start and to compile, and then through their turns.
train.DEADLINE_SECONDS = 900


def precision(model: str) -> str:
    return "bf16" if model == "gpt2" else "f32"


def plain(model: str, device: str, micro_batches: int) -> list[str]:
    script = str(train.HERE / "gpu_plain.py")
    return [sys.executable, script, model, device, str(micro_batches), precision(model)]


def commands(binary: str, model: str, device: str) -> dict[str, list[str]]:
    loop = plain(model, device, MICRO_BATCHES)
    flags = ["--device", device, "--precision", precision(model), "--heartbeat-timeout", "10m"]
    ours = [*train.command(binary, model, 1, MICRO_BATCHES), *flags]
    sides = {"ours": ours, "plain": [*loop, "alike"]}
    sides |= {"compiled": [*ours, "--compile"], "fastest": [*loop, "fastest"]}
    return sides | ({"host": [*ours, "--exchange", "host"]} if model == "gpt2" else {})


def measure(binary: str, model: str, device: str) -> dict[str, float]:
    with warmed_up(commands(binary, model, device), binary) as jobs:
        return take_turns(jobs)


@contextlib.contextmanager
def warmed_up(sides: dict[str, list[str]], ours: str) -> Iterator[dict[str, train.Job]]:
    """Starts all `sides`, and stops each once it is warm."""
    with contextlib.ExitStack() as stack:
        jobs = {
            side: stack.enter_context(train.launch(command, peer=command[0] != ours))
            for side, command in sides.items()
        }
        for job in jobs.values():
            job.steps(train.WARM_UP_STEPS, 0, 0)
            job.signal(signal.SIGSTOP)
        yield jobs


def take_turns(jobs: dict[str, train.Job]) -> dict[str, float]:
    turns = [{side: job.take_turn() for side, job in jobs.items()} for _ in range(TURNS)]
    return {side: statistics.median(t for turn in turns for t in turn[side]) for side in jobs}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:4])))

"""Measures an optimizer that is shared out among eight workers, and prints one JSON object.

    shard.py FLOCKSTEP

For each side it has the bytes that each further parameter costs a worker, and the smaller model's
seconds for a step in each round. `gaps` has our seconds from commit to commit across a kill, each
with those of a usual step. `added` has the bytes for each parameter that a save, a join and a kill
add to our fullest worker, in each round.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import train

WORKERS, EACH, ROUNDS = 8, 2, 3
MODELS = ("layers-512", "layers-1024")
OURS, KILLED = "ours", "ours, after a kill"


@contextlib.contextmanager
def warm(side: str, model: str, more: str = "") -> Iterator[train.Job]:
    if side == OURS:
        flags = f"--accumulate {EACH} --shard optimizer --heartbeat-timeout 5m {more}"
        line = [*train.command(sys.argv[1], model, WORKERS, EACH), *flags.split()]
    else:
        line = train.torchrun(WORKERS, "train_ddp.py", side, model, EACH)
    with train.launch(line, peer=side != OURS) as job:
        job.steps(3, 0, 0)
        yield job


def peak(job: train.Job) -> float:
    return max(job.peak_pss(WORKERS) for _ in range(3))


def fullest_in(job: train.Job, action: Callable[[train.Job], object]) -> int:
    """The greatest PSS of any one worker, with its interpreter, while the action lasts."""
    most = 0
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(action, job)
        while not acting.done():
            for pid in (int(joined["pid"]) for joined in job.events("worker_joined")):
                # A worker that was killed has none.
                with contextlib.suppress(OSError):
                    most = max(most, sum(map(train.pss, [pid, *train.descendants(pid)])))
        acting.result()
    return most


def take_steps(job: train.Job) -> None:
    job.steps(len(job.events("step_committed")), 3, 0)


def save(job: train.Job) -> None:
    line = [sys.argv[1], "checkpoint", "save", str(job.folder)]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


def await_new_shares(job: train.Job) -> None:
    while len(job.events("shares_held")) < 2:
        time.sleep(0.25)
    job.steps(len(job.events("step_committed")), 1, 0)


def replace_a_worker(job: train.Job) -> None:
    os.kill(int(job.events("worker_joined")[-1]["pid"]), signal.SIGKILL)
    await_new_shares(job)


def added_by(event: str) -> float:
    """No slope: peaks move by whole gradients, so that of two differences could have any value."""
    with warm(OURS, MODELS[-1]) as job, contextlib.ExitStack() as stack:
        usual = fullest_in(job, take_steps)
        if event == "join":
            line = [sys.argv[1], "worker", "--join", str(job.folder)]
            stack.enter_context(train.launch(line, peer=False))
        action = {"save": save, "join": await_new_shares, "kill": replace_a_worker}[event]
        return (fullest_in(job, action) - usual) / (job.gradient_bytes() // 4)


def gaps() -> Iterator[tuple[float, float]]:
    """Kills a holder in the middle of a step, each time once all eight have their shares."""
    with warm(OURS, MODELS[0], "--min-workers 1") as job:
        for _ in range(ROUNDS):
            while len(job.events("shares_held")[-1]["shares"]) < WORKERS:  # type: ignore[arg-type]
                time.sleep(0.25)
            usual = statistics.median(job.steps(len(job.events("step_committed")), 4, 0, 0.01))
            done, told = len(job.events("step_committed")), len(job.events("shares_held"))
            time.sleep(usual / 2)
            os.kill(int(job.events("worker_joined")[-1]["pid"]), signal.SIGKILL)
            yield max(job.steps(done - 1, 2, 0)[:2]), usual
            while len(job.events("shares_held")) == told:
                time.sleep(0.25)
        if job.events("went_back"):
            sys.exit("a checkpoint was read")


def main() -> None:
    peaks: dict[str, list[float]] = defaultdict(list)
    parameters = []
    for model in MODELS:
        for side in ("zero", "fsdp", OURS):
            with warm(side, model) as job:
                peaks[side].append(peak(job))
                if side == OURS:
                    parameters.append(job.gradient_bytes() // 4)
                    replace_a_worker(job)
                    peaks[KILLED].append(peak(job))
    added = {by: [added_by(by) for _ in range(ROUNDS)] for by in ("save", "join", "kill")}
    with contextlib.ExitStack() as stack:
        jobs = {}
        for side in ("zero", OURS):
            jobs[side] = stack.enter_context(warm(side, MODELS[0]))
            jobs[side].signal(signal.SIGSTOP)
        steps = [[statistics.mean(job.take_turn()) for job in jobs.values()] for _ in range(ROUNDS)]
    more = parameters[1] - parameters[0]
    slopes = {side: (large - small) / more for side, (small, large) in peaks.items()}
    pairs = [(ours, zero) for zero, ours in steps]
    print(json.dumps({"slopes": slopes, "added": added, "steps": pairs, "gaps": list(gaps())}))


if __name__ == "__main__":
    main()

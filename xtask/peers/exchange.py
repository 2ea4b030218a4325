"""Times the exchange from device to device, over Gloo, from outside the sides' processes.

    exchange.py FLOCKSTEP steps MODEL MICRO_BATCHES_PER_WORKER
    exchange.py FLOCKSTEP kills

`steps` prints the mean seconds of a step of each side. `kills` prints the seconds of a usual step,
and those lost to each kill.
"""

import contextlib
import itertools
import json
import os
import signal
import statistics
import sys
import time

import train

GLOO, WORKERS, KILLS, STEPS_BETWEEN = ["--exchange", "gloo"], 3, 6, 5


def await_group(job: train.Job, after: float = 0) -> int:
    """Waits for a group that was chosen `after` then, and counts the forms so far."""
    while True:
        chosen = job.events("exchange_chosen")
        if chosen and str(chosen[-1]["form"]) == "gloo" and chosen[-1]["time"] > after:
            return len(chosen)
        time.sleep(0.1)


def turn_over_gloo(job: train.Job) -> list[float]:
    """A turn in which a step went through the host does not count."""
    while True:
        job.signal(signal.SIGCONT)
        forms = await_group(job)
        steps = job.take_turn()
        if len(job.events("exchange_chosen")) == forms:
            return steps


def steps(binary: str, model: str, each: int) -> dict[str, float]:
    sides = {"ddp": train.command("ddp", model, 2, each)}
    sides["ours"] = train.command(binary, model, 2, each) + GLOO
    timed: dict[str, list[float]] = {side: [] for side in sides}
    with contextlib.ExitStack() as stack:
        jobs = {}
        for side, command in sides.items():
            jobs[side] = stack.enter_context(train.launch(command, peer=side == "ddp"))
            jobs[side].steps(train.WARM_UP_STEPS, 0, 0.0)
            jobs[side].signal(signal.SIGSTOP)
        for _ in range(train.TURNS):
            timed["ddp"] += jobs["ddp"].take_turn()
            timed["ours"] += turn_over_gloo(jobs["ours"])
    return {side: statistics.mean(seconds) for side, seconds in timed.items()}


def kills(binary: str) -> dict[str, float | list[float]]:
    command = [*train.command(binary, "waiting", WORKERS, 1), *GLOO, "--min-workers", "1"]
    with train.launch([*command, "--max-restarts", "100"], peer=False) as job:

        def settle(joins: int) -> float:
            """Waits for a group of all, and returns the seconds of its usual step."""
            while len(ready := job.events("worker_ready")) < joins:
                time.sleep(0.1)
            await_group(job, ready[-1]["time"])
            done = len(job.events("step_committed"))
            return statistics.median(job.steps(done, STEPS_BETWEEN, 0, poll=0.005))

        usual, lost = settle(WORKERS), []
        for kill in range(KILLS):
            done = len(job.events("step_committed"))
            # From the start of a step to its exchange.
            time.sleep(usual * 0.97 * kill / (KILLS - 1))
            os.kill(int(job.events("worker_joined")[kill]["pid"]), signal.SIGKILL)
            settle(WORKERS + kill + 1)
            times = [event["time"] for event in job.events("step_committed")][done - 1 :]
            lost.append(max(after - before for before, after in itertools.pairwise(times)) - usual)
    return {"step": usual, "lost": lost}


if __name__ == "__main__":
    binary, what, *rest = sys.argv[1:]
    print(json.dumps(kills(binary) if what == "kills" else steps(binary, rest[0], int(rest[1]))))

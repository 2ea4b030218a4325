"""Times one round of a run with audits beside one without.

    audits.py FLOCKSTEP

Audits go by the clock, so the two cannot take turns: they run at once, on the same cores. The
output is one JSON object: each side's steps a second, over the same stretch of time.
"""

import contextlib
import itertools
import json
import os
import sys
import time
from pathlib import Path

from train import WARM_UP_STEPS, Job, command, descendants, launch

SECONDS = 120


def pin(job: Job) -> None:
    """Gives each worker a core. If left to move, two equal runs differ by as much as the bar."""
    cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
    for worker, core in zip(job.events("worker_joined"), cores, strict=False):
        for pid in [int(worker["pid"]), *descendants(int(worker["pid"]))]:
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), {core})


def speed(job: Job, start: float, end: float) -> float:
    times = [it["time"] for it in job.events("step_committed") if start <= it["time"] <= end]
    return (len(times) - 1) / (times[-1] - times[0])


def main(binary: str) -> None:
    arguments = command(binary, "gpt", 2, 1)
    with (
        launch(arguments, peer=False) as audited,
        launch([*arguments, "--audits", "false"], peer=False) as plain,
    ):
        for job in (audited, plain):
            job.steps(WARM_UP_STEPS, 0, 0.0)
            pin(job)
        start = time.time()
        time.sleep(SECONDS)
        end = time.time()
        if not any(event["time"] > start for event in audited.events("audited")):
            sys.exit("no audit fell into the time that was measured")
        print(json.dumps([speed(job, start, end) for job in (audited, plain)]))


if __name__ == "__main__":
    main(sys.argv[1])

"""Measures the exchange through the host, from outside, and prints one JSON object.

    overlap.py FLOCKSTEP hidden|workers|hosts

`hosts` makes two network namespaces, and prints `null` if it may not.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import train

COMMON = "--transport tcp --check-every 1000000 --heartbeat-timeout 1m"
WAITING = f"{COMMON} --set model=waiting --micro-batches 64 --micro-batch-size 1"
TURNS, COUNTED_STEPS = 3, 10
ADDRESSES, PORT = ("10.77.0.1", "10.77.0.2"), 7700


def command(binary: str, workers: int, flags: str) -> list[str]:
    return train.flockstep(binary, workers, "overlap_models.py", flags)


def notes(job: train.Job, what: str) -> Iterator[tuple[Path, int, float]]:
    for file in job.folder.glob("notes-*.jsonl"):
        for entry in map(json.loads, file.read_text().split("\n")[:-1]):
            if entry["what"] == what:
                yield file, entry["step"], entry["time"]


def between(job: train.Job, first: str, second: str) -> float:
    """The median time from a step's last `first` note to its last `second` note."""
    starts, ends = (
        {step: time for _, step, time in sorted(notes(job, what), key=lambda note: note[2])}
        for what in (first, second)
    )
    return statistics.median(ends[step] - starts[step] for step in ends if step > 2)


def hidden(binary: str) -> dict[str, float]:
    flags = f"{COMMON} --set model=deep --micro-batches 2 --micro-batch-size 2048"
    with train.launch(command(binary, 2, flags), peer=False) as free:
        free.steps(2, 3, 0)
        free.signal(signal.SIGSTOP)
        transfer = between(free, "backward", "last gradient") / 2
        # Each of two workers sends half of its gradient, and then half of the sum.
        bits = round(8 * free.gradient_bytes() / transfer / 1000)
        flags += f" --bandwidth-limit {bits}kbit"
        with train.launch(command(binary, 2, flags), peer=False) as limited:
            limited.steps(2, 8, 0)
            limited.signal(signal.SIGSTOP)
            exposed = between(limited, "last gradient", "update")
            turns = [[job.take_turn() for job in (limited, free)] for _ in range(TURNS)]
    step, free_step = (
        statistics.median(t for turn in side for t in turn) for side in zip(*turns, strict=True)
    )
    return {"transfer": transfer, "exposed": exposed, "step": step, "free_step": free_step}


def traffic(job: train.Job, interface: str, columns: tuple[int, ...]) -> dict[str, float]:
    """The gradients' worth that cross an interface in a step, and the largest lease meanwhile."""

    def read(after: int) -> tuple[int, int]:
        job.steps(after, 0, 0, poll=0.005)
        lines = Path(f"/proc/{job.pid}/net/dev").read_text().splitlines()
        [counters] = (line.split()[1:] for line in lines if line.split()[0] == f"{interface}:")
        return len(job.events("step_committed")), sum(int(counters[at]) for at in columns)

    first, before = read(train.WARM_UP_STEPS)
    last, after = read(first + COUNTED_STEPS - 1)
    leases = Counter(
        (file, step) for file, step, _ in notes(job, "last gradient") if first < step <= last
    )
    gradients = (after - before) / (last - first) / job.gradient_bytes()
    return {"gradients": gradients, "lease": max(leases.values())}


def workers(binary: str) -> dict[str, float]:
    with train.launch(command(binary, 7, WAITING), peer=False) as job:
        return traffic(job, "lo", (0,))


def hosts(binary: str) -> dict[str, float] | None:
    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    names = [f"flockstep-bench-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            return None
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        near, far = (["ip", "netns", "exec", name] for name in names)
        scheduler = f"{ADDRESSES[0]}:{PORT}"
        flags = f"{WAITING} --transport auto --min-workers 8 --listen {scheduler} --insecure"
        job = stack.enter_context(train.launch([*near, *command(binary, 4, flags)], peer=False))
        for _ in range(4):
            join = [binary, "worker", "--join", scheduler, "--insecure"]
            stack.enter_context(train.launch([*far, *join], peer=False))
        # Bytes received, and bytes sent.
        return traffic(job, "wire", (0, 8))


if __name__ == "__main__":
    part = {"hidden": hidden, "workers": workers, "hosts": hosts}[sys.argv[2]]
    print(json.dumps(part(sys.argv[1])))

"""Times one round of the training benchmark, from outside the sides' processes.

    train.py FLOCKSTEP MODEL WORKERS MICRO_BATCHES_PER_WORKER [noisy]

A shared machine's speed drifts by more than the sides differ. So all of them live at once, and are
stopped and continued in short turns. The output is one JSON object: the seconds of each side's
timed steps, the peak PSS for each worker, and the size of a gradient. Memory is sampled while a
side is alone, as processes that share a page divide it.
"""

import contextlib
import glob
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent.absolute()
# As in train_models, which this process does not import: it would load torch.
SIZES = {"gpt": 12, "mlp": 32, "gpt2": 8, "layers-512": 8, "layers-1024": 8}
SIZES |= {"simulated": 2, "waiting": 2}
WARM_UP_STEPS, TIMED_SECONDS, TIMED_STEPS, SAMPLED_SECONDS = 6, 3.0, 8, 1.5
TURNS, TURN_SECONDS, TURN_STEPS = 5, 1.0, 2
DEADLINE_SECONDS = 300
# Flockstep's workers keep the memory that they free, so the peer's get the same from glibc.
PEER_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def torchrun(workers: int, script: str, *arguments: object) -> list[str]:
    flags = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return [sys.executable, *flags.split(), *map(str, (workers, HERE / script, *arguments))]


def flockstep(binary: str, workers: int, script: str, flags: str) -> list[str]:
    run = f"run --run-dir . --steps 1000000 --workers {workers} --min-workers {workers}"
    flags = f"{run} --device cpu {flags}"
    python = ["--python", f"{HERE / script}:workload", "--python-exe", sys.executable]
    return [binary, *flags.split(), *python]


def command(side: str, model: str, workers: int, each: int) -> list[str]:
    if side in ("ddp", "floor"):
        return torchrun(workers, "train_ddp.py", side, model, each)
    flags = f"--micro-batches {workers * each} --micro-batch-size {SIZES[model]}"
    # It is silent for the others' turns.
    flags += f" --set model={model} --heartbeat-timeout 1m"
    return flockstep(side, workers, "train_models.py", flags)


def descendants(pid: int) -> list[int]:
    found = []
    # Unlike `Path.glob`, this passes over a process that ends meanwhile.
    for children in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, Path(children).read_text().split()):
                found += [child, *descendants(child)]
    return found


def pss(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


class Job:
    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path) -> None:
        self._process, self.pid, self.folder = process, process.pid, folder
        self._deadline = time.monotonic() + DEADLINE_SECONDS

    def events(self, kind: str) -> list[dict[str, float]]:
        if self._process.poll() is not None or time.monotonic() > self._deadline:
            sys.exit(f"the job has stopped or is stuck:\n{(self.folder / 'output').read_text()}")
        journal = self.folder / "events.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def steps(self, skip: int, least: int, seconds: float, poll: float = 0.25) -> list[float]:
        """The seconds of the steps after the first `skip`, once there are enough of them."""
        while True:
            times = [event["time"] for event in self.events("step_committed")][skip:]
            if len(times) > least and times[-1] - times[0] >= seconds:
                return [after - before for before, after in itertools.pairwise(times)]
            time.sleep(poll)

    def gradient_bytes(self) -> int:
        return int((self.folder / "gradient-bytes").read_text())

    def exported_bytes(self) -> float:
        """The gradient bytes that a lone worker moves to the host in a step."""
        self.signal(signal.SIGCONT)
        [address] = re.findall(r"dashboard is at (\S+)", (self.folder / "output").read_text())
        pattern = r"^flockstep_device_(exported_bytes|updates)_total\S* (\S+)"
        # A worker that was stopped for long has no metrics until its next reading.
        while True:
            self.events("step_committed")
            with urllib.request.urlopen(f"{address}metrics") as response:
                totals = dict(re.findall(pattern, response.read().decode(), re.M))
            if len(totals) == 2:
                return float(totals["exported_bytes"]) / float(totals["updates"])
            time.sleep(0.25)

    def warm_steps(self) -> list[float]:
        return self.steps(WARM_UP_STEPS, TIMED_STEPS, TIMED_SECONDS)

    def signal(self, number: int) -> None:
        for pid in [self._process.pid, *descendants(self._process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def take_turn(self) -> list[float]:
        """Continues a job that is stopped, times its steps from the third on, and stops it."""
        done = len(self.events("step_committed"))
        self.signal(signal.SIGCONT)
        steps = self.steps(done + 1, TURN_STEPS, TURN_SECONDS)
        self.signal(signal.SIGSTOP)
        return steps

    def peak_pss(self, workers: int) -> float:
        """Everything below the launcher counts: for Flockstep, its scheduler too."""
        pids, peak = descendants(self._process.pid), 0
        end = time.monotonic() + SAMPLED_SECONDS
        while time.monotonic() < end:
            peak = max(peak, sum(map(pss, pids)))
        return peak / workers


@contextlib.contextmanager
def launch(arguments: list[str], *, peer: bool) -> Iterator[Job]:
    """Runs a side in a folder of its own, and ends it afterwards."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    if peer:
        environment |= PEER_ALLOCATOR | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output").open("w") as output:
        process = subprocess.Popen(
            arguments, cwd=name, env=environment, stdout=output, stderr=output
        )
        job = Job(process, Path(name))
        try:
            yield job
        finally:
            job.signal(signal.SIGCONT)
            process.terminate()
            process.wait()


@contextlib.contextmanager
def neighbour() -> Iterator[None]:
    """Another program, which takes a core for a quarter of the time, in bursts of about 50 ms."""
    program = (
        "import random, time\n"
        "random.seed(0)\n"
        "while True:\n"
        "    end = time.monotonic() + random.expovariate(1 / 0.05)\n"
        "    while time.monotonic() < end: pass\n"
        "    time.sleep(random.expovariate(1 / 0.15))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield
        finally:
            process.kill()


def main(binary: str, model: str, workers: int, each: int, *, noisy: bool) -> None:
    def start(side: str, stack: contextlib.ExitStack) -> Job:
        arguments = command(side, model, workers, each)
        job = stack.enter_context(launch(arguments, peer=side != binary))
        job.steps(WARM_UP_STEPS, 0, 0.0)
        return job

    with contextlib.ExitStack() as own:
        with contextlib.ExitStack() as peers:
            jobs = {"ddp": start("ddp", peers)}
            peak = {"ddp": jobs["ddp"].peak_pss(workers)}
            jobs["ddp"].signal(signal.SIGSTOP)
            if model != "simulated":
                jobs["floor"] = start("floor", peers)
                jobs["floor"].signal(signal.SIGSTOP)
            jobs["ours"] = start(binary, own)
            jobs["ours"].signal(signal.SIGSTOP)

            steps: dict[str, list[float]] = {side: [] for side in jobs}
            if noisy:
                peers.enter_context(neighbour())
            for _ in range(TURNS):
                for side, job in jobs.items():
                    steps[side] += job.take_turn()
            gradient = jobs["ddp"].gradient_bytes()
        jobs["ours"].signal(signal.SIGCONT)
        peak["ours"] = jobs["ours"].peak_pss(workers)
    print(json.dumps({"steps": steps, "peak_pss": peak, "gradient_bytes": gradient}))


if __name__ == "__main__":
    main(
        sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), noisy="noisy" in sys.argv[5:]
    )

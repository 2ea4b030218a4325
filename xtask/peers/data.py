"""Measures one part of the data benchmark.

    data.py FLOCKSTEP PART

It prints one JSON object, which has for each figure the rounds of ours and the peer's.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
import streaming
from streaming.base.shuffle import get_shuffle

import data_files
import train
from data_sides import STEP
from flockstep import data
from flockstep._data.flows import ByIndex, Lane

HOSTS, ROUNDS = 4, 3
Figures = dict[str, list[tuple[float, float]]]


def command(binary: str, kind: str, flags: str, verb: str = "run") -> list[str]:
    flags += f" --device cpu --micro-batches {HOSTS} --micro-batch-size {STEP // HOSTS}"
    python = ["--python", f"{train.HERE / 'data_sides.py'}:workload", "--python-exe"]
    return [binary, verb, *flags.split(), "--set", f"kind={kind}", *python, sys.executable]


def start(line: list[str], folder: Path, **variables: object) -> "subprocess.Popen[bytes]":
    folder.mkdir(exist_ok=True)
    own = os.environ | {name: str(value) for name, value in variables.items()}
    with (folder / "output").open("w") as output:
        return subprocess.Popen(line, cwd=folder, env=own, stdout=output, stderr=output)


def finish(process: "subprocess.Popen[bytes]", folder: Path) -> None:
    if process.wait(train.DEADLINE_SECONDS):
        sys.exit(f"the run has failed:\n{(folder / 'output').read_text()}")


def registered(folder: Path, files: int) -> int:
    """Writes files of 8 MB, and gives their bytes."""
    data_files.write(folder, "jsonl", files, 2000, 4000)
    data.Sharded(folder, data.JsonLines(), save=folder / "flockstep.json")
    return sum(file.stat().st_size for file in folder.glob("*.jsonl"))


def locality(binary: str, root: Path) -> Figures:
    share, rounds = registered(root / "data", 256) / HOSTS / 2**20, []
    for number in range(ROUNDS):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = f"--epochs 1 --min-workers {HOSTS} --port {free.getsockname()[1]}"
        flags += f" --seed {number} --run-dir {root}/run-{number}"
        job = {"WORLD_SIZE": HOSTS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "LOCAL_RANK": 0}
        with data_files.serve(root / "data") as (url, sent):
            hosts = {}
            for rank in range(HOSTS):
                own = f"{flags} --advertise 127.0.0.{rank + 1}"
                line, home = command(binary, "registered", own, "launch"), root / f"{number}-{rank}"
                hosts[home] = start(
                    line, home, DATA=f"{url}/{rank}", RANK=rank, XDG_CACHE_HOME=home, **job
                )
            for home, host in hosts.items():
                finish(host, home)
        rounds.append((max(sent.values()) / 2**20, share))
    return {"": rounds}


def memory(binary: str, root: Path) -> Figures:
    def peak(folder: Path, size: int) -> float:
        line, most = command(binary, "registered", "--epochs 1 --workers 1 --run-dir run"), 0
        with data_files.serve(folder) as (url, _), tempfile.TemporaryDirectory() as home:
            run = start(line, Path(home), DATA=f"{url}/0", CAP=size // 10, XDG_CACHE_HOME=home)
            while run.poll() is None:
                with contextlib.suppress(OSError, StopIteration):
                    most = max(most, sum(map(train.pss, train.descendants(run.pid))))
                time.sleep(0.1)
            finish(run, Path(home))
        return most / 2**20

    large, small = ((root / str(n), registered(root / str(n), n)) for n in (320, 32))
    return {"": [(peak(*large), peak(*small)) for _ in range(ROUNDS)]}


def starts(binary: str, root: Path) -> Figures:
    def until_a_step(kind: str, folder: Path, run_dir: str, steps: int) -> float:
        line = command(binary, kind, f"--steps {steps} --workers 1 --run-dir {run_dir}")
        began = time.time()
        finish(start(line, root, DATA=folder), root)
        events = map(json.loads, (root / run_dir / "events.jsonl").read_text().splitlines())
        times = [event["time"] for event in events if event["event"] == "step_committed"]
        return float(next(at for at in times if at > began) - began)

    figures: Figures = {}
    folders = {n: data_files.write(root / str(n), "parquet", n, 4 * STEP, 4000) for n in (80, 8)}
    for kind, name in [("parquet", "Parquet"), ("stream", "a `datasets` stream")]:
        late = {files: round(0.9 * 4 * files) for files in folders}
        for files, folder in folders.items():
            until_a_step(kind, folder, f"{kind}-{files}", late[files])
        for turn in range(1, ROUNDS + 1):
            new = [until_a_step(kind, f, f"{kind}-{n}-{turn}", 1) for n, f in folders.items()]
            old = [until_a_step(kind, f, f"{kind}-{n}", late[n] + turn) for n, f in folders.items()]
            figures.setdefault(f"{name}, a new run", []).append((new[0], new[1]))
            figures.setdefault(f"{name}, a resume at 90%", []).append((old[0], old[1]))
    return figures


def speed(binary: str, root: Path) -> Figures:
    shape = 16, 25_000, 1000
    figures: Figures = {}
    with streaming.MDSWriter(out=str(root / "mds"), columns={"text": "str", "label": "int"}) as mds:
        for row in (row for file in range(shape[0]) for row in data_files.rows(file, *shape[1:])):
            mds.write(row)
    for kind, name in [("parquet", "Parquet"), ("jsonl", "JSONL")]:
        os.environ["DATA"] = folder = str(data_files.write(root / kind, kind, *shape))
        peer = [sys.executable, str(train.HERE / "data_sides.py")]
        flags = "--epochs 1000000 --workers 1 --run-dir . --heartbeat-timeout 5m"
        lines = {
            "ours": command(binary, kind, flags),
            "`datasets`": [*peer, "datasets", folder],
            "Streaming": [*peer, "streaming", str(root / "mds")],
        }
        with contextlib.ExitStack() as stack:
            jobs = {}
            for side, line in lines.items():
                jobs[side] = stack.enter_context(train.launch(line, peer=side != "ours"))
                jobs[side].steps(train.WARM_UP_STEPS, 0, 0.0)
                jobs[side].signal(signal.SIGSTOP)
            for _ in range(ROUNDS):
                turns = [
                    {s: job.take_turn() for s, job in jobs.items()} for _ in range(train.TURNS)
                ]
                steps = {side: [at for turn in turns for at in turn[side]] for side in jobs}
                ours, *peers = (STEP * len(own) / sum(own) for own in steps.values())
                for side, theirs in zip(list(jobs)[1:], peers, strict=True):
                    figures.setdefault(f"{name}, beside {side}", []).append((ours, theirs))
    return figures


class Numbers(data.Pipeline):
    """The order that `Sharded` gives to microshards of 512 samples, with nothing to read."""

    def __init__(self, length: int) -> None:
        super().__init__("numbers", length, shuffle=True, shards=[512] * (length >> 9), window=16)
        self._runs = [1] * (length >> 9)

    def _read(self, indices: list[int]) -> list[int]:
        return indices


def mixing(_binary: str, _root: Path) -> Figures:
    shards, length = numpy.full(1024, 1 << 14), 1 << 24
    figures: Figures = {}
    # Sorted by source. The largest of the 16 sources is 16 times the smallest.
    ends = numpy.cumsum(1 / numpy.arange(1, 17))
    ends *= length / ends[-1]

    def entropy(order: numpy.ndarray) -> float:
        """The mean of a step's, where each host takes its batches from its quarter of `order`."""
        sources = numpy.searchsorted(ends, order).reshape(HOSTS, -1, STEP // HOSTS)
        counts = numpy.stack([(sources == n).sum((0, 2)) for n in range(len(ends))]) / STEP
        return float(-(counts * numpy.log2(counts.clip(1e-9))).sum(0).mean())

    for seed in range(ROUNDS):
        lanes = (Lane(seed, True, 0, number, HOSTS) for number in range(HOSTS))
        blocks = (block for lane in lanes for block, _ in ByIndex(Numbers(length))._blocks(lane, 0))
        ours = entropy(numpy.array(list(blocks)))
        peers = {
            "a full shuffle": numpy.random.default_rng(seed).permutation(length),
            "Streaming's default": get_shuffle("py1e", shards, HOSTS, seed, 0, 4_000_000 // HOSTS),
        }
        for name, order in peers.items():
            figures.setdefault(f"beside {name}", []).append((ours, entropy(order)))
    return figures


if __name__ == "__main__":
    parts = {part.__name__: part for part in (locality, starts, memory, speed, mixing)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.argv[1]).parent), os.environ["PATH"]])
        os.environ.update(XDG_CACHE_HOME=folder, HF_HUB_OFFLINE="1", PYTHONDONTWRITEBYTECODE="")
        print(json.dumps(parts[sys.argv[2]](sys.argv[1], Path(folder))))

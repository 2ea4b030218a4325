"""Times a step of DDP and one of Flockstep on a real cluster. Start it as any DDP program:

    torchrun --nnodes N --nproc-per-node 8 ... cluster.py FLOCKSTEP MODEL MICRO_BATCHES [FLAG...]

MICRO_BATCHES is for each rank, and the flags go to `flockstep launch`. On GPUs both sides use NCCL
and bf16 autocast, and otherwise Gloo. Rank 0 prints both times.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from json import loads
from pathlib import Path
from subprocess import run

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import train_models

# Flockstep's group forms while it warms up.
WARM_UP_STEPS, TIMED_STEPS = 100, 50
ON_GPU = torch.cuda.device_count() > 0
LIBRARY = "nccl" if ON_GPU else "gloo"


def ddp(name: str, micro_batches: int) -> float:
    make_model, make_batch, size = train_models.MODELS[name]
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if ON_GPU else "cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    dist.init_process_group(LIBRARY)
    model = DistributedDataParallel(make_model().to(device), gradient_as_bucket_view=True)
    optimizer, started = train_models.optimizer(model), 0.0
    for step in range(WARM_UP_STEPS + TIMED_STEPS + 1):
        if step in (WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS):
            dist.all_reduce(done := torch.zeros(1, device=device))
            done.item()
            seconds, started = time.perf_counter() - started, time.perf_counter()
        for index in range(micro_batches):
            inputs, labels = (part.to(device, non_blocking=True) for part in make_batch(size))
            with model.no_sync() if index + 1 < micro_batches else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU):
                    loss = train_models.loss(model, (inputs, labels))
                (loss / micro_batches).backward()
        if name in train_models.CLIP_NORMS:
            torch.nn.utils.clip_grad_norm_(model.parameters(), train_models.CLIP_NORMS[name])
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
    return seconds / TIMED_STEPS


def flockstep(binary: str, name: str, micro_batches: int, flags: list[str]) -> list[float]:
    """On rank 0, the seconds of the timed steps."""
    ranks, size = int(os.environ["WORLD_SIZE"]), train_models.MODELS[name][2]
    own = f"--steps {WARM_UP_STEPS + TIMED_STEPS} --min-workers {ranks} --set model={name}"
    own += f" --micro-batches {ranks * micro_batches} --micro-batch-size {size}"
    own += f" --accumulate {micro_batches} --exchange {LIBRARY} --exchange-without-tls"
    own += " --device cuda --precision bf16" if ON_GPU else " --device cpu"
    python = ["--python", f"{Path(train_models.__file__)}:workload", "--python-exe", sys.executable]
    with tempfile.TemporaryDirectory() as folder:
        run(
            [binary, "launch", "--run-dir", "run", *own.split(), *python, *flags],
            cwd=folder,
            check=True,
        )
        if os.environ["RANK"] != "0":
            return []
        events = list(map(loads, Path(folder, "run/events.jsonl").read_text().splitlines()))
    last = [event for event in events if event["event"] == "exchange_chosen"][-1]
    if last["form"] != LIBRARY or last["step"] >= WARM_UP_STEPS + TIMED_STEPS - 10:
        sys.exit(f"too few steps went over {LIBRARY}: {last}")
    commits = [event for event in events if event["event"] == "step_committed"]
    times = [
        event["time"] for event in commits if event["step"] >= max(WARM_UP_STEPS, last["step"])
    ]
    return [after - before for before, after in itertools.pairwise(times)]


if __name__ == "__main__":
    binary, name, each, *flags = sys.argv[1:]
    theirs = ddp(name, int(each))
    torch.cuda.empty_cache()
    if timed := flockstep(str(Path(binary).absolute()), name, int(each), flags):
        ours, theirs = 1e3 * statistics.mean(timed), 1e3 * theirs
        print(f"a step: Flockstep {ours:.1f} ms, DDP {theirs:.1f} ms ({ours / theirs:.2f})")

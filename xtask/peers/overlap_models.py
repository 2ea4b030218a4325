"""The workloads of the overlap benchmark. Each worker notes what it does in a file of its own."""

import json
import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import flockstep
import train_models

WAITED_SECONDS = 0.05


def note(what: str) -> None:
    entry = {"what": what, "step": flockstep.context().step, "time": time.time()}
    with Path(f"notes-{os.getpid()}.jsonl").open("a") as notes:
        print(json.dumps(entry), file=notes)


def workload(config: flockstep.Config) -> flockstep.Workload:
    """`deep` computes. `waiting` has a gradient of 4 MiB, and waits in place of computing."""
    is_deep, size = config["model"] == "deep", config.run.micro_batch_size
    width = 512 if is_deep else 1024
    model = train_models.layers(width) if is_deep else nn.Linear(width, width)
    optimizer = train_models.optimizer(model)
    optimizer.register_step_pre_hook(lambda *_: note("update"))
    train_models.note_gradient_bytes(model)

    def loss(model: nn.Module, batch: Tensor) -> Tensor:
        batch.requires_grad_().register_hook(lambda _: note("last gradient"))
        mean: Tensor = model(batch).square().mean()
        time.sleep(0 if is_deep else WAITED_SECONDS)
        note("backward")
        return mean

    train = flockstep.data.Batches(lambda *_: torch.randn(size, width), identity="random")
    return flockstep.Workload(model=model, optimizer=optimizer, train=train, loss=loss)

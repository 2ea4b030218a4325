"""A plain training loop, which logs the time of each step until it is ended.

gpu_plain.py MODEL DEVICE MICRO_BATCHES f32|bf16 alike|fastest

`alike` has Flockstep's default determinism. `fastest` has none, and is compiled.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import train_models


def main(name: str, device: str, micro_batches: int, precision: str, style: str) -> None:
    make_model, make_batch, size = train_models.MODELS[name]
    model, on_gpu = make_model().to(device), device != "cpu"
    optimizer = train_models.optimizer(model)
    loss_of: Callable[[nn.Module, train_models.Batch], Tensor] = train_models.loss
    if style == "fastest":
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if on_gpu else None)
        torch.autograd.set_multithreading_enabled(False)
        # A CUDA graph overwrites its outputs, so gradients are added into tensors of their own.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
    else:
        torch.use_deterministic_algorithms(True, warn_only=False)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    with Path("events.jsonl").open("w", buffering=1) as log:
        for step in itertools.count(1):
            total = torch.zeros((), device=device)
            for _ in range(micro_batches):
                batch = [part.contiguous() for part in make_batch(size)]
                if on_gpu:
                    batch = [part.pin_memory().to(device, non_blocking=True) for part in batch]
                if style == "fastest":
                    torch.compiler.cudagraph_mark_step_begin()
                with torch.autocast(torch.device(device).type, torch.bfloat16, precision == "bf16"):
                    loss = loss_of(model, (batch[0], batch[1])) / micro_batches
                torch.autograd.backward(loss)
                total += loss.detach()
            if (limit := train_models.CLIP_NORMS.get(name)) is not None:
                nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad(set_to_none=style != "fastest")
            # Reading the loss is the step's one wait for the device.
            event = {"event": "step_committed", "step": step, "loss": total.item()}
            print(json.dumps(event | {"time": time.time()}), file=log)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4], sys.argv[5])

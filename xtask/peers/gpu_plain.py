"""A plain training loop, which logs the time of each step until it is ended.

gpu_plain.py MODEL DEVICE MICRO_BATCHES
"""

import itertools
import json
import sys
import time
from pathlib import Path

import torch

import train_models


def main(name: str, device: str, micro_batches: int) -> None:
    make_model, make_batch, size = train_models.MODELS[name]
    model = make_model().to(device)
    optimizer = train_models.optimizer(model)
    with Path("events.jsonl").open("w", buffering=1) as log:
        for step in itertools.count(1):
            total = torch.zeros((), device=device)
            for _ in range(micro_batches):
                inputs, targets = (part.to(device, non_blocking=True) for part in make_batch(size))
                loss = train_models.loss(model, (inputs, targets)) / micro_batches
                torch.autograd.backward(loss)
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            # Reading the loss is the step's one wait for the device.
            event = {"event": "step_committed", "step": step, "loss": total.item()}
            print(json.dumps(event | {"time": time.time()}), file=log)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))

"""Prints the seconds of each warm step of PyTorch's fused AdamW or SGD on mlp, as a JSON list."""

import json
import sys
import time

import torch

import train_models

WARM_UP_STEPS, TIMED_STEPS = 5, 20


def main(name: str) -> None:
    torch.set_num_threads(1)
    model = train_models.mlp()
    if name == "AdamW":
        optimizer = train_models.optimizer(model)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    gradients = [torch.randn_like(parameter) for parameter in model.parameters()]
    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient.clone()
        started = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds[WARM_UP_STEPS:]))


if __name__ == "__main__":
    main(sys.argv[1])

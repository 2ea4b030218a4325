"""The workloads of the run directories beside this file, which commit `06e6f3b` wrote."""

import torch
from torch import nn

import flockstep


def workload(config):
    dtype = getattr(torch, config.get("dtype", "float32"))
    places = torch.arange(31 * 4).view(31, 4)
    rows = [((row * 37 % 17 / 8 - 1).to(dtype), int(row[0]) % 3) for row in places]
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.2), nn.Tanh(), nn.Linear(5, 3)).to(dtype)
    model.register_buffer("calls", torch.tensor(0))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def loss(model, batch):
        model.calls += 1
        return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])

    return flockstep.Workload(
        model=torch.compile(model, backend="eager") if config.get("compiled", False) else model,
        optimizer=optimizer,
        lr_scheduler=lambda step: 0.9**step,
        train=rows,
        loss=loss,
    )

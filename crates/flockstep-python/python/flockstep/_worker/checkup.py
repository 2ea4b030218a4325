"""The workload with which `flockstep doctor` tries a device."""

import torch
from torch import nn

import flockstep


def workload(_: flockstep.Config) -> flockstep.Workload:
    model = nn.Linear(8, 8)
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        train=torch.utils.data.TensorDataset(torch.ones(1024, 8)),
        loss=lambda model, batch: model(batch[0]).square().mean(),
    )

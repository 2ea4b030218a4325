"""A model with tied weights, a frozen part and a buffer, under each kind of optimizer."""

import contextlib
from pathlib import Path

import torch
from torch import nn, optim

import flockstep
from cluster import kill_this_worker_once


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, width), nn.BatchNorm1d(width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.late, self.head = nn.Linear(width, width), nn.Linear(width, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.layers[1].requires_grad_(False)

    def forward(self, tokens):
        hidden = self.layers(self.norm(self.embedding(tokens))).tanh()
        # It gets its state later than the others do, so that the order of the state tells.
        return self.head(self.late(hidden) if flockstep.context().step > 2 else hidden)


def muon(parameters):
    flat = [p for p in parameters if p.dim() == 2]
    rest = [p for p in parameters if p.dim() != 2]
    return flockstep.Optimizers(optim.Muon(flat, 0.02), optim.AdamW(rest, 0.02))


OPTIMIZERS = {
    "adamw": lambda parameters: optim.AdamW(parameters, 0.02),
    "fused": lambda parameters: optim.AdamW(parameters, 0.02, fused=True),
    "sgd": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, foreach=True),
    "muon": muon,
    "adafactor": lambda parameters: optim.Adafactor(parameters, 0.02),
    "adagrad": lambda parameters: optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.5),
}
# An old torch lacks these.
LACKING = [name for name in ("Muon", "Adafactor") if not hasattr(optim, name)]
OPTIMIZERS = {name: make for name, make in OPTIMIZERS.items() if name.title() not in LACKING}


def make(optimizer="adamw", dtype="float32", width=8, trap=0, damage=0):
    model = Tied(width).to(getattr(torch, dtype))
    optimizer = OPTIMIZERS[optimizer](list(model.parameters()))
    average, tokens = optim.swa_utils.AveragedModel(model), torch.randint(11, (64,))

    def loss(model, batch):
        if flockstep.context().step == trap:
            kill_this_worker_once()
        return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])

    @torch.no_grad()
    def after_step(model, step):
        if step == damage:
            with contextlib.suppress(FileExistsError):
                Path("damaged").touch(exist_ok=False)
                average.module.late.weight[3, 3] += 1
        model.layers[0].weight.clamp_(-0.3, 0.3)
        average.update_parameters(model)

    data = torch.utils.data.TensorDataset(tokens, tokens.roll(1))
    return flockstep.Workload(
        model=model,
        optimizer=optimizer,
        lr_scheduler=optim.lr_scheduler.StepLR(optimizer, 3, 0.9),
        train=data,
        validation=data,
        loss=loss,
        clip_norm=1.0,
        state={"average": average},
        after_step=after_step,
    )


def workload(config):
    kind, dtype = config.get("optimizer", "adamw"), config.get("dtype", "float32")
    return make(kind, dtype, 96, config.operational("trap", 0), config.operational("damage", 0))

"""The tests' workloads. They keep notes in the working directory, and take orders from it."""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import flockstep

SYMBOLS, WIDTH = 11, 96
LR, CLIP = 0.02, 0.5
# Each micro-batch of a step after the one in this file waits.
GATE = Path("gate")


def note(name, **fields):
    with open(f"{name}.jsonl", "a") as notes:
        notes.write(json.dumps(fields | {"pid": os.getpid()}) + "\n")


def warm_up(completed):
    return min(1.0, (completed + 1) / 8)


class Tokens(torch.utils.data.Dataset):
    """Sequences with these numbers of targets."""

    def __init__(self, targets, *, augment=False):
        self.targets, self.augment = targets, augment

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        tokens = (torch.arange(100) * (index + 1) + index) % SYMBOLS
        labels = (tokens + 1) % SYMBOLS
        labels[self.targets[index] :] = -100
        # Samples have very different means.
        shift = 3.0 * index
        if self.augment:
            shift += random.random() + np.random.rand() + torch.rand(()).item()
        return {"index": index, "tokens": tokens, "labels": labels, "shift": np.float32(shift)}


class Net(nn.Module):
    def __init__(self, *, noisy):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.body = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if noisy else nn.Identity()
        self.dropout = nn.Dropout(0.3 if noisy else 0.0)
        self.rare, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, SYMBOLS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, batch):
        hidden = self.body(self.frozen(self.embedding(batch["tokens"])))
        hidden = hidden + batch["shift"][:, None, None] / 30
        hidden = self.dropout(torch.tanh(self.norm(hidden.flatten(0, 1)).view_as(hidden)))
        rare = batch["index"] == 1
        if rare.any():
            hidden = hidden + rare[:, None, None] * self.rare(hidden)
        return self.head(hidden / 10).flatten(0, 1)


def token_loss(model, batch):
    logits, labels = model(batch), batch["labels"].flatten()
    counted = labels != -100
    accuracy = (logits.argmax(1) == labels)[counted].float().mean()
    mean = functional.cross_entropy(logits, labels)
    return flockstep.Loss(mean=mean, count=counted.sum(), metrics={"accuracy": accuracy})


def noted_loss(model, batch):
    at = flockstep.context()
    while GATE.exists() and at.step > int(GATE.read_text() or 0):
        time.sleep(0.01)
    samples, draw = batch["index"].tolist(), torch.rand(()).item()
    note("batches", step=at.step, epoch=at.epoch, samples=samples, draw=draw)
    return token_loss(model, batch)


# In any order, the micro-batch of one sample is sometimes a sample with no target.
PLAIN_TARGETS = [1, 99, 0, 0, 0, 0, 0, 0, 40]


def plain(config):
    """Nothing in it depends on how a step is cut up, so a plain loop must agree with it."""
    model = Net(noisy=False)
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=config.get("lr", LR), eps=1e-4),
        lr_scheduler=warm_up,
        train=Tokens(PLAIN_TARGETS[: config.get("samples", 9)]),
        loss=noted_loss,
        clip_norm=CLIP,
    )


TARGETS = [(37 * index) % 100 * (index % 3 > 0) for index in range(27)]


def everything(config):
    model = Net(noisy=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.get("lr", LR), fused=True)
    train = Tokens(TARGETS, augment=True)
    schedules = torch.optim.lr_scheduler
    cosine = schedules.CosineAnnealingLR(optimizer, config.run.total_steps(train))
    scheduler = schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, 0.1, 1, 20), cosine], [20]
    )
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))

    def after_step(model, step):
        average.update_parameters(model)
        note("rates", step=step, epoch=flockstep.context().epoch, lr=scheduler.get_last_lr()[0])

    def export(model, folder):
        note("exports")
        torch.save(average.module.state_dict(), folder / "average.pt")

    return flockstep.Workload(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        train=train,
        loss=noted_loss,
        clip_norm=CLIP,
        validation={"validation": Tokens([1] * 7), "test": Tokens([5] * 3), "train": train},
        eval_loss=token_loss,
        eval_model=average.module,
        state={"average": average},
        after_step=after_step,
        export=export,
        on_event=lambda event: note("heard", event=event),
    )


def faulty(config):
    """A regression on generated batches, with `--set fault=` at step 3."""
    model, fault = nn.Linear(4, 1), config.get("fault")

    def batch(index, seed):
        if fault == "loader" and flockstep.context().step == 3:
            os.abort()
        return torch.randn(2, 4)

    def loss(model, inputs):
        mean = model(inputs).square().mean()
        if fault == "detached":
            return mean.detach()
        if flockstep.context().step != 3:
            return mean
        if fault == "raise":
            raise ZeroDivisionError("scripted at step 3")
        if fault == "greedy":
            inputs.new_empty(1 << 40)
        if fault == "hang":
            time.sleep(3600)
        # Torch has no deterministic form of this.
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return mean * float("nan") if fault == "not-finite" else mean

    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        train=flockstep.data.Batches(batch, identity="normal"),
        loss=loss,
    )


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(SYMBOLS, 16), nn.LayerNorm(16)
        self.head = nn.Linear(16, SYMBOLS)

    def forward(self, tokens):
        hidden = functional.dropout(self.embedding(tokens), 0.1, self.training)
        return self.head(self.norm(hidden + hidden.mean(1, keepdim=True)).tanh())


def ragged(config):
    """Sequences of many lengths, longer ones from step 4 on, and a short last micro-batch."""
    model, fixed = Reader(), config.get("length", 0)

    def collate(samples):
        length = 3 + sum(samples) % 5 + 40 * (flockstep.context().step >= 4)
        return torch.randint(SYMBOLS, (len(samples), fixed or length))

    def loss(model, tokens):
        # Flat, as CUDA has no deterministic form of it for more dimensions.
        logits, targets = model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()
        total = functional.cross_entropy(logits, targets, reduction="sum")
        return flockstep.Loss(sum=total, count=tokens.numel())

    if config.get("own", False):
        model.compile()
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=LR, fused=True),
        train=list(range(37)),
        validation=list(range(5)),
        collate=collate,
        loss=loss,
        clip_norm=CLIP,
    )


def large(config):
    """Its gradient and each of its batches are larger than 64 MiB."""
    model = nn.Linear(4200, 4200)
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        train=flockstep.data.Batches(lambda *_: torch.ones(4200, 4200), identity="ones"),
        loss=lambda model, inputs: model(inputs[:2]).square().mean(),
    )

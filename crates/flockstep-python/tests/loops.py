"""Workloads with what real loops have, each with a plain loop that does the same."""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import TensorDataset, default_collate

import flockstep
from cluster import kill_this_worker_once


def labelled(count):
    points = torch.randn(count, 2)
    return TensorDataset(points, (points[:, 0] + torch.randn(count) > 1).long())


def f1(guesses, labels):
    return 2 * (guesses * labels).sum() / (guesses.sum() + labels.sum())


def classify(model, batch):
    logits, labels = model(batch[0]), batch[1]
    # Rows whose length differs from batch to batch.
    ragged = labels[:, None].repeat(1, 1 + int(labels.sum()))
    predictions = {"guesses": logits.argmax(1), "labels": labels, "ragged": ragged}
    return flockstep.Loss(
        mean=cross_entropy(logits, labels), count=len(labels), predictions=predictions
    )


def measure(predictions):
    guesses, labels = predictions["guesses"], predictions["labels"]
    filled = (predictions["ragged"] == labels[:, None]) | (predictions["ragged"] == -100)
    return {"f1": f1(guesses, labels), "rows": len(labels), "aligned": filled.all()}


def deciding(config):
    """It overfits, so its best step is an early one."""
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    model.seen, trap = 0, config.operational("trap", 0)

    def after_evaluation(model, metrics):
        model.seen += 1
        if flockstep.context().step == trap:
            kill_this_worker_once()

    return flockstep.Workload(
        model=model,
        optimizer=optimizer,
        lr_scheduler=ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
        lr_metric=config.get("metric", "loss"),
        train=labelled(48),
        shuffle=False,
        validation=labelled(203),
        loss=classify,
        metrics=measure,
        after_step=lambda model, _: flockstep.log({"seen": model.seen}),
        after_evaluation=after_evaluation,
        export=lambda model, folder: torch.save(model.state_dict(), folder / "model.pt"),
    )


def stopping(_):
    model = nn.Linear(2, 2)
    model.total = 0.0

    def after_step(model, _):
        update = flockstep.context().update
        model.total += sum(update.notes)
        flockstep.log({"total": model.total, "ends_epoch": update.ends_epoch})

    def loss(model, batch):
        mean = cross_entropy(model(batch[0]), batch[1])
        return flockstep.Loss(mean=mean, count=len(batch[1]), notes=len(batch[1]))

    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        train=labelled(40),
        loss=loss,
        after_step=after_step,
        should_stop=lambda: model.total >= 100 and "it has seen 100 samples",
    )


def two_optimizers(_):
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    muon = torch.optim.Muon([model[2].weight], 0.02)
    rest = torch.optim.AdamW([p for p in model.parameters() if p is not model[2].weight], 0.01)
    return flockstep.Workload(
        model=model,
        optimizer=flockstep.Optimizers(muon, rest),
        lr_scheduler=[StepLR(muon, 3, 0.5), StepLR(rest, 5, 0.5)],
        train=labelled(64),
        shuffle=False,
        loss=lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
    )


def gan(_):
    def net(outputs):
        return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, outputs))

    def judged(model, points, as_real):
        logits = model["critic"](points)
        return binary_cross_entropy_with_logits(logits, torch.full_like(logits, as_real))

    def critic_loss(model, batch):
        return judged(model, batch[0], 1) + judged(model, model["maker"](batch[1]), 0)

    def maker_loss(model, batch):
        return judged(model, model["maker"](batch[1]), 1)

    model = nn.ModuleDict({"critic": net(1), "maker": net(2)})
    critic, maker = (torch.optim.Adam(part.parameters(), 0.01) for part in model.values())
    return flockstep.Workload(
        model=model,
        optimizer=flockstep.Optimizers(critic, maker),
        loss=flockstep.Turns((critic, critic_loss), (critic, critic_loss), (maker, maker_loss)),
        train=TensorDataset(torch.randn(64, 2) + 2, torch.randn(64, 2)),
        shuffle=False,
    )


def contrastive(config):
    model = nn.Sequential(
        nn.Linear(4, 16), nn.Dropout(config.get("dropout", 0.0)), nn.Linear(16, 8)
    )
    model.scale = nn.Parameter(torch.tensor(2.0))

    def loss(model, embeddings):
        logits = embeddings[0] @ embeddings[1].T * model.scale
        return cross_entropy(logits, torch.arange(len(logits)))

    views = torch.randn(58, 4)
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.3),
        train=TensorDataset(views, views + 0.3 * torch.randn(58, 4)),
        shuffle=False,
        loss=flockstep.Contrastive(
            embed=lambda model, batch: [normalize(model(view)) for view in batch], loss=loss
        ),
    )


def plain_steps(workload, size):
    """Steps without end on large batches of `size`, and gives each step's gradient norm."""
    turns = getattr(workload.loss, "turns", [(workload.optimizer, workload.loss)])
    data, step = workload.train, 0
    while True:
        for start in range(0, len(data), size):
            optimizer, loss = turns[step % len(turns)]
            batch = default_collate([data[i] for i in range(start, min(start + size, len(data)))])
            workload.model.zero_grad()
            value = loss(workload.model, batch)
            (value.mean if isinstance(value, flockstep.Loss) else value).backward()
            held = [p.grad for group in optimizer.param_groups for p in group["params"]]
            for one in getattr(optimizer, "optimizers", [optimizer]):
                one.step()
            for scheduler in (
                workload.lr_scheduler if isinstance(workload.lr_scheduler, list) else ()
            ):
                scheduler.step()
            step += 1
            yield torch.nn.utils.get_total_norm(held).item()

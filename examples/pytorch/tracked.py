"""A script that starts its own run, ends it early, and sends its curves to MLflow. No download.

pip install mlflow
python examples/pytorch/tracked.py --workers 2
mlflow ui --backend-store-uri sqlite:///mlflow.db
"""

import argparse
from typing import Any

import mlflow
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import flockstep


def points(count: int) -> TensorDataset:
    """One in ten lies in a small disc, so accuracy would say little."""
    xy = torch.randn(count, 2)
    return TensorDataset(xy, ((xy + 0.2 * torch.randn(count, 2)).norm(dim=1) < 0.5).long())


def loss(model: nn.Module, batch: list[Tensor]) -> flockstep.Loss:
    logits, labels = model(batch[0]), batch[1]
    mean = nn.functional.cross_entropy(logits, labels)
    return flockstep.Loss(mean=mean, count=len(labels), predictions=(logits.argmax(1), labels))


def metrics(predictions: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    guesses, labels = predictions
    return {"f1": 2 * (guesses * labels).sum() / (guesses.sum() + labels.sum())}


def track(event: dict[str, Any]) -> None:
    match event["event"]:
        case "step_committed" if event["loss"] is not None:
            mlflow.log_metric("loss", event["loss"], step=event["step"])
        case "step_logged":
            mlflow.log_metrics(event["values"], step=event["step"])
        case "evaluated":
            values = {f"validation/{name}": value for name, value in event["metrics"].items()}
            mlflow.log_metrics(values, step=event["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--lr", type=float, default=0.03)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    workload = flockstep.Workload(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
        train=points(2048),
        validation=points(1024),
        loss=loss,
        metrics=metrics,
        after_step=lambda model, _: flockstep.log({"weight_norm": model[0].weight.norm()}),
        on_event=track,
    )
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    with mlflow.start_run():
        mlflow.log_params(vars(options))
        _, history = flockstep.fit(
            workload,
            workers=options.workers,
            epochs=options.epochs,
            eval_every="epoch",
            keep_best="max:f1",
            patience=5,
        )
    print("the model is that of step", history.summary["best"]["step"])


if __name__ == "__main__":
    main()

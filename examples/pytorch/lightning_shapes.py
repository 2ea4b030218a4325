"""An image classifier for Lightning. Only the import of `Trainer` is Flockstep's. No download.

pip install "flockstep[lightning]"
python examples/pytorch/lightning_shapes.py --devices 2

It tells noisy discs, squares, diamonds and rings apart.
"""

import argparse
from typing import Any

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from flockstep.lightning import Trainer

SIDE, CLASSES = 24, 4


def draw(count: int, seed: int) -> TensorDataset:
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, [count], generator=random)
    x, y, size = torch.rand(3, count, 1, 1, generator=random)
    line = torch.linspace(-1, 1, SIDE)
    across, down = (line - x / 2 + 0.25).abs(), (line[:, None] - y / 2 + 0.25).abs()
    radius = across.hypot(down)
    distances = torch.stack([radius, across.maximum(down), across + down, (radius - 0.5).abs() * 4])
    images = distances[labels, torch.arange(count)] < 0.4 + 0.3 * size
    noise = 0.3 * torch.randn(count, SIDE, SIDE, generator=random)
    return TensorDataset((images + noise)[:, None], labels)


class Shapes(lightning.LightningDataModule):
    def __init__(self, samples: int, shuffle: bool) -> None:
        super().__init__()
        self.samples, self.shuffle = samples, shuffle

    def setup(self, stage: str) -> None:
        self.train, self.held_out = draw(self.samples, seed=0), draw(self.samples // 8, seed=1)

    def train_dataloader(self) -> Any:
        return DataLoader(self.train, batch_size=32, shuffle=self.shuffle)

    def val_dataloader(self) -> Any:
        return DataLoader(self.held_out, batch_size=64)


class Classifier(lightning.LightningModule):
    def __init__(self, dropout: float = 0.1, rate: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        layers: list[nn.Module] = []
        for inputs, outputs in [(1, 16), (16, 32), (32, 64)]:
            layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GELU()]
        self.net = nn.Sequential(
            *layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(576, CLASSES)
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=CLASSES, average="macro")

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("train_loss", loss, on_epoch=True)
        self.log("train_accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        logits = self.net(batch[0])
        self.f1.update(logits, batch[1])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("val_f1", self.f1)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--patience", type=int, default=3)
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    lightning.seed_everything(0)
    best = ModelCheckpoint(monitor="val_f1", mode="max", save_last=True)
    trainer = Trainer(
        devices=options.devices,
        max_epochs=options.epochs,
        gradient_clip_val=1.0,
        logger=CSVLogger("."),
        log_every_n_steps=10,
        callbacks=[
            best,
            EarlyStopping("val_loss", patience=options.patience),
            LearningRateMonitor(),
        ],
    )
    trainer.fit(Classifier(options.dropout), Shapes(options.samples, options.shuffle))
    print(f"the best F1 is {best.best_model_score:.3f}, in {best.best_model_path}")


if __name__ == "__main__":
    main()

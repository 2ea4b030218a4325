"""`flockstep.lightning.Trainer`, with a tiny module."""

from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import flockstep
from cluster import assert_one_worker_was_replaced, kill_this_worker_once
from flockstep.lightning import Trainer

pytestmark = pytest.mark.usefixtures("as_a_user")


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.body(x).relu())

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Busy(Plain):
    """It does all that a module may."""

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        members = [
            torchmetrics.classification.BinaryAUROC(),
            torchmetrics.classification.BinaryF1Score(),
        ]
        self.scores = torchmetrics.MetricCollection(members)
        self.outputs, self.held_out, self.means, self.history = [], [], [], {}

    def on_train_epoch_start(self):
        self.body.requires_grad_(self.current_epoch >= 2)

    def on_after_batch_transfer(self, batch, _):
        return [2 * batch[0], batch[1]]

    def training_step(self, batch, batch_idx):
        if isinstance(self.trainer, Trainer) and self.global_step == 7:
            kill_this_worker_once()
        logits = self(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1]) * (1 + 1 / (1 + self.current_epoch))
        self.scores.update(logits.softmax(1)[:, 1], batch[1])
        self.outputs.append(loss.detach())
        self.history.setdefault("batches", []).append(batch_idx)
        self.log("loss", loss, on_step=False, on_epoch=True)
        self.log("last", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="max")
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()
        self.means.append(torch.stack(self.outputs).mean().item())
        self.outputs.clear()
        self.logger.experiment.add("weights", self.head.bias.detach().clone())

    def validation_step(self, batch, _):
        self.held_out.append(nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.log("held_out", torch.stack(self.held_out).mean())
        self.held_out.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": "held_out"},
        }


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.rows, self.added, self.experiment = [], [], self

    def log_metrics(self, metrics, step):
        self.rows.append(dict(metrics, step=step))

    def log_hyperparams(self, _):
        pass

    def add(self, _, value):
        self.added.append(value)


def loader(count=38, seed=0, **options):
    random = torch.Generator().manual_seed(seed)
    points = torch.randn(count, 3, generator=random)
    labels = (points[:, 0] + 2 * torch.randn(count, generator=random) > 0).long()
    return DataLoader(TensorDataset(points, labels), **{"batch_size": 4} | options)


def fit(kind, module, *data, ckpt_path=None, **arguments):
    trainer = kind(**{"accelerator": "cpu", "max_epochs": 2, "logger": False} | arguments)
    trainer.fit(module, *data or [loader()], ckpt_path=ckpt_path)
    return trainer


def assert_alike(ours, theirs, tolerance=1e-5):
    found, expected = (trainer.lightning_module.state_dict() for trainer in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert (ours.global_step, ours.current_epoch) == (theirs.global_step, theirs.current_epoch)


def test_hooks_metrics_a_plateau_and_the_usual_callbacks_are_as_in_the_original():
    def run(kind, folder, **arguments):
        own = [
            callbacks.ModelCheckpoint(folder, monitor="held_out", save_top_k=2),
            callbacks.EarlyStopping("held_out", patience=8),
            callbacks.LearningRateMonitor(),
        ]
        arguments |= {"max_epochs": 50, "accumulate_grad_batches": 4, "val_check_interval": 4}
        return fit(
            kind, Busy(), loader(), loader(20, 1), callbacks=own, logger=Recorder(), **arguments
        )

    cluster = {"workers": 3, "min_workers": 3, "replicas": 1, "accumulate": 1}
    ours, theirs = run(Trainer, "ours", flockstep=cluster), run(lightning.Trainer, "theirs")
    assert_one_worker_was_replaced(Path("lightning_logs/flockstep/run-1"))
    assert 3 < theirs.current_epoch < 50
    assert_alike(ours, theirs)
    assert ours.logger.rows == [pytest.approx(row, rel=1e-4) for row in theirs.logger.rows]
    assert len({row["lr-SGD"] for row in ours.logger.rows if "lr-SGD" in row}) > 1
    torch.testing.assert_close(ours.logger.added, theirs.logger.added)
    assert ours.lightning_module.means == pytest.approx(theirs.lightning_module.means, rel=1e-4)
    assert ours.lightning_module.history == theirs.lightning_module.history
    torch.testing.assert_close(ours.callback_metrics, theirs.callback_metrics, atol=1e-5, rtol=0)
    assert sorted(p.name for p in Path("ours").iterdir()) == sorted(
        p.name for p in Path("theirs").iterdir()
    )
    best, usual = (
        Busy.load_from_checkpoint(t.checkpoint_callback.best_model_path) for t in (ours, theirs)
    )
    torch.testing.assert_close(best.state_dict(), usual.state_dict(), atol=1e-5, rtol=0)


def test_bf16_clipping_by_value_a_moving_average_and_a_step_limit():
    def run(kind):
        clipping = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
        average = callbacks.EMAWeightAveraging(decay=0.8)
        return fit(
            kind, Plain(), precision="bf16-mixed", max_steps=13, callbacks=[average], **clipping
        )

    ours, theirs = run(Trainer), run(lightning.Trainer)
    assert_alike(ours, theirs)
    ours.save_checkpoint("own.ckpt")
    momenta = [t.optimizers[0].state_dict()["state"] for t in (ours, theirs)]
    torch.testing.assert_close(torch.load("own.ckpt")["optimizer_states"][0]["state"], momenta[1])


def test_a_resume_with_more_epochs_keeps_its_replicas_and_equals_one_large_batch():
    fit(Trainer, Plain(), loader(40), devices=2, max_epochs=1)
    resumed = fit(Trainer, Plain(), loader(40), max_epochs=3, ckpt_path="last")
    assert_alike(resumed, fit(lightning.Trainer, Plain(), loader(40, batch_size=8), max_epochs=3))
    assert len(list(Path("lightning_logs/flockstep").iterdir())) == 1


def test_a_resume_with_another_rate_is_refused():
    class Slower(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)

    fit(Trainer, Plain(), max_epochs=1)
    with pytest.raises(flockstep.UsageError, match=r"optimizer\.lr"):
        fit(Trainer, Slower(), ckpt_path="last")


class Curriculum(Plain):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.scale = 1 + self.current_epoch


class DecaysAndPrints(callbacks.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2
        if trainer.is_global_zero:
            print("decayed")


@pytest.mark.parametrize(
    ("words", "module", "own"),
    [("TensorDataset.scale", Curriculum, []), ("two callbacks", Plain, [DecaysAndPrints()])],
)
def test_a_hook_that_would_make_the_workers_differ_is_refused(words, module, own):
    with pytest.raises(flockstep.UsageError, match=words):
        fit(Trainer, module(), callbacks=own)


class Manual(Plain):
    automatic_optimization = False


class OwnBackward(Plain):
    def on_after_backward(self):
        pass


class SeesBatches(callbacks.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        print(len(batch))


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.total = 0.0

    def training_step(self, batch):
        self.total += len(batch[0])
        return super().training_step(batch)

    def on_train_epoch_end(self):
        self.log("total", self.total)


class Gathering(Plain):
    def training_step(self, batch):
        return self(self.all_gather(batch[0])).sum()


SAMPLED = loader(sampler=WeightedRandomSampler([1] * 38, 38))
REFUSALS = {
    "precision='64-true'": lambda: Trainer(precision="64-true"),
    "strategy='fsdp'": lambda: Trainer(strategy="fsdp"),
    "limit_train_batches=0.5": lambda: Trainer(limit_train_batches=0.5),
    "sync_batchnorm=True": lambda: Trainer(sync_batchnorm=True),
    "ckpt_path='other.ckpt'": lambda: fit(Trainer, Plain(), ckpt_path="other.ckpt"),
    "automatic_optimization=False": lambda: fit(Trainer, Manual()),
    "OwnBackward.on_after_backward": lambda: fit(Trainer, OwnBackward()),
    "SeesBatches.on_train_batch_end": lambda: fit(Trainer, Plain(), callbacks=[SeesBatches()]),
    "the callback Timer": lambda: fit(Trainer, Plain(), callbacks=[callbacks.Timer()]),
    "WeightedRandomSampler": lambda: fit(Trainer, Plain(), SAMPLED),
    "that is a list": lambda: fit(Trainer, Plain(), [loader(), loader()]),
    "self.all_gather": lambda: fit(Trainer, Gathering(), flockstep={"replicas": 2}),
    "training_step changes self.total": lambda: fit(Trainer, Counting()),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_honoured_is_refused_by_name_before_the_first_step(words):
    with pytest.raises(flockstep.UsageError, match=words):
        REFUSALS[words]()
    assert not any("step_committed" in path.read_text() for path in Path().glob("**/events.jsonl"))

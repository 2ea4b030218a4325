"""From what a loss function returns to sums that the runtime can add, with no wait for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._loss import Loss
from flockstep._worker import nested
from flockstep._worker.channel import Message
from flockstep._worker.divisors import Term, Weight
from flockstep._worker.readings import Number, Readings

IGNORED = -100
SAY_THE_COUNT = (
    "return flockstep.Loss(mean=loss, count=N), where N is what the mean was divided by, such as "
    f"(labels != {IGNORED}).sum(), or that of labels[:, 1:] if the model shifts them"
)


@dataclass(frozen=True)
class Measure:
    total: Tensor
    mean: Tensor | None
    weight: Weight
    terms: list[Term]
    _loss: Number
    _count: Number
    _weight: Number
    _metrics: Mapping[str, Number]
    _doubts: Mapping[str, Number] = field(default_factory=dict)
    """Why it would be weighted wrongly, each with whether that is so."""
    predictions: Any = None
    notes: Any = None

    @classmethod
    def of(cls, loss: Loss, readings: Readings) -> "Measure":
        value = scalar(loss.sum if loss.mean is None else loss.mean)
        count: Weight = loss.count
        if isinstance(count, Tensor) and count.device == value.device:
            count = _one("the loss's count", count.detach())
            weight: Weight = count.to(value.dtype)
        else:
            count = weight = float(count)
        mean, total = (None, value) if loss.mean is None else (value, value * weight)
        metrics = {name: readings.number(_metric(name, v)) for name, v in loss.metrics.items()}
        counted = readings.number(count)
        measure = cls(total, mean, weight, [], readings.number(total), counted, counted, metrics)
        if torch.is_grad_enabled():
            return replace(measure, notes=nested.detached(loss.notes))
        return replace(measure, predictions=loss.predictions)

    @classmethod
    def of_mean(
        cls,
        mean: Tensor,
        samples: int,
        terms: list[Term],
        weight: Weight,
        doubts: Mapping[str, float | Tensor],
        readings: Readings,
    ) -> "Measure":
        total, weighed = mean * weight, readings.number(weight)
        return cls(
            total,
            mean,
            weight,
            terms,
            readings.number(total),
            lambda: float(samples if weighed() > 0 else 0),
            weighed,
            {},
            {why: readings.number(flag) for why, flag in doubts.items()},
        )

    @property
    def is_counted(self) -> bool:
        """Whether the count is known without asking the device."""
        return not isinstance(self.weight, Tensor)

    def without_graph(self) -> "Measure":
        mean = None if self.mean is None else self.mean.detach()
        return replace(self, total=self.total.detach(), mean=mean)

    def count(self) -> int:
        count = self._count()
        if not (count >= 0 and count.is_integer()):
            raise UsageError(f"the loss has count={count:g}, but it must be a whole number from 0")
        return int(count)

    def message(self) -> Message:
        """Floats go as text, because JSON has no NaN."""
        for why, flag in self._doubts.items():
            if flag():
                raise UsageError(
                    f"the loss is a bare mean, but {why}, so micro-batches would be weighted "
                    f"wrongly: {SAY_THE_COUNT}"
                )
        if (count := self.count()) == 0:
            return {"loss": "0", "count": 0, "weight": "0", "metrics": {}}
        weight, factor = repr(self._weight()), 1 if self.mean is None else count
        metrics = {name: repr(factor * value()) for name, value in self._metrics.items()}
        return {"loss": repr(self._loss()), "count": count, "weight": weight, "metrics": metrics}


def scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        hint = ": return its .loss" if hasattr(loss, "loss") else ""
        found = type(loss).__name__
        raise UsageError(f"the loss must be a tensor or a flockstep.Loss, but is a {found}{hint}")
    return _one("the loss", loss).to(torch.promote_types(loss.dtype, torch.float32))


def _one(what: str, tensor: Tensor) -> Tensor:
    if tensor.numel() != 1:
        raise UsageError(f"{what} must be one number, but has the shape {tuple(tensor.shape)}")
    return tensor.reshape(())


def _metric(name: str, value: float | Tensor) -> float | Tensor:
    if name in ("loss", "count"):
        raise UsageError(f"a metric cannot be called {name}, as the run reports that itself")
    return _one(f"the metric {name}", value) if isinstance(value, Tensor) else value


def ignored_labels(batch: Any) -> Tensor | None:
    """Whether any of a batch's integer `labels`, or of its last item, is one that losses ignore."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else getattr(batch, "labels", None)
    if labels is None and isinstance(batch, list | tuple) and len(batch) > 1:
        labels = batch[-1]
    if isinstance(labels, Tensor) and labels.dtype in (torch.int64, torch.int32):
        return (labels == IGNORED).any()
    return None

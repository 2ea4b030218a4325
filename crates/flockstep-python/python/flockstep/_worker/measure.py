"""From what a loss function returns to sums that the runtime can add, with no wait for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._loss import Loss
from flockstep._worker.channel import Message
from flockstep._worker.readings import Number, Readings

_IGNORED = -100


@dataclass(frozen=True)
class Measure:
    total: Tensor
    is_counted: bool
    """Whether the count is known without asking the device."""
    _loss: Number
    _count: Number
    _metrics: Mapping[str, Number]
    _metrics_are_means: bool
    _is_misweighted: Number

    @classmethod
    def of(
        cls, result: object, samples: int, has_ignored: Tensor | None, readings: Readings
    ) -> "Measure":
        misweighted: float | Tensor = 0
        if not isinstance(result, Loss):
            misweighted = 0 if has_ignored is None else has_ignored
            result = Loss(mean=_scalar(result), count=samples)
        total, count = _scalar(result.sum if result.mean is None else result.mean), result.count
        if isinstance(count, Tensor) and count.device == total.device:
            count = _one("the loss's count", count.detach())
            factor: float | Tensor = count.to(total.dtype)
        else:
            factor = float(count)
        if result.mean is not None:
            total = total * factor
        return cls(
            total,
            not isinstance(factor, Tensor),
            readings.number(total),
            readings.number(count if isinstance(factor, Tensor) else factor),
            {name: readings.number(_metric(name, value)) for name, value in result.metrics.items()},
            result.mean is not None,
            readings.number(misweighted),
        )

    def without_graph(self) -> "Measure":
        return replace(self, total=self.total.detach())

    def count(self) -> int:
        count = self._count()
        if not (count >= 0 and count.is_integer()):
            raise UsageError(f"the loss has count={count:g}, but it must be a whole number from 0")
        return int(count)

    def message(self) -> Message:
        """Floats go as text, because JSON has no NaN."""
        if self._is_misweighted():
            raise UsageError(
                f"the loss is a bare mean, but the batch has labels of {_IGNORED}, so "
                "micro-batches would be weighted wrongly: return flockstep.Loss(mean=loss, "
                f"count=(labels != {_IGNORED}).sum()), counting labels[:, 1:] if the model "
                "shifts them"
            )
        if (count := self.count()) == 0:
            return {"loss": "0", "count": 0, "metrics": {}}
        factor = count if self._metrics_are_means else 1
        metrics = {name: repr(factor * value()) for name, value in self._metrics.items()}
        return {"loss": repr(self._loss()), "count": count, "metrics": metrics}


def _scalar(loss: object) -> Tensor:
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
        return (labels == _IGNORED).any()
    return None

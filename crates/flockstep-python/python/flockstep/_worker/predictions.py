"""Metrics over the predictions for a whole validation set."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flockstep import _context
from flockstep._errors import UsageError
from flockstep._worker import codec, nested
from flockstep._worker.measure import IGNORED


def encode(predictions: Any) -> str:
    """Those of one batch."""
    if predictions is None:
        raise UsageError(
            "the workload has metrics=, so in evaluation its loss must return "
            "flockstep.Loss(..., predictions=...)"
        )
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in nested.leaves(predictions)):
        raise UsageError("predictions= takes tensors with a row for each sample")
    return codec.dumps(predictions, "predictions")


class Gatherer:
    def __init__(self) -> None:
        self._batches: list[Any] = []

    def add(self, lines: str, *, first: bool) -> None:
        self._batches = [*([] if first else self._batches), *map(codec.loads, lines.splitlines())]

    def conclude(self, metrics: Callable[[Any], Mapping[str, Any]]) -> dict[str, float]:
        batches, self._batches = self._batches, []
        found = _context.numbers("metrics=", metrics(nested.combine(batches, _join)))
        if taken := found.keys() & {"loss", "count"}:
            raise UsageError(f"a metric cannot be called {min(taken)}, as the run reports that")
        return found


def _join(parts: list[Tensor]) -> Tensor:
    """Rows that are shorter than others, as sequences are, are filled up."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    sizes = [max(column) for column in zip(*(part.shape[1:] for part in parts), strict=True)]
    filler = IGNORED if parts[0].is_signed() else 0

    def filled(part: Tensor) -> Tensor:
        lacking = [size - own for size, own in zip(sizes, part.shape[1:], strict=True)]
        return functional.pad(part, [n for end in lacking[::-1] for n in (0, end)], value=filler)

    return torch.cat(list(map(filled, parts)))

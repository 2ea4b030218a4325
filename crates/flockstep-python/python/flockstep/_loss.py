"""What a loss may return beyond a bare mean, and the losses that are more than a function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from flockstep._errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A batch's loss as a `sum` or a `mean` over `count` targets, such as tokens.

    A step divides once by the total count, so its gradient is that of one large batch. A batch
    with a count of 0 contributes nothing, and its mean may be NaN.
    """

    sum: Tensor | None = None
    mean: Tensor | None = None
    count: int | Tensor
    metrics: Mapping[str, float | Tensor] = field(default_factory=dict)
    """Sums beside `sum`, and means beside `mean`, over the same count. The run reports means."""
    predictions: Any = None
    """In evaluation, tensors with a row for each sample, which the workload's `metrics` gets."""
    notes: Any = None
    """In training, any small value that state can hold. `after_step` gets those of its step."""

    def __post_init__(self) -> None:
        if (self.sum is None) == (self.mean is None):
            raise UsageError("flockstep.Loss takes either sum= or mean=, with count=")


LossFunction = Callable[[Any, Any], Tensor | Loss]


@dataclass(frozen=True, kw_only=True)
class Contrastive:
    """A loss over the embeddings of a whole step, in which each sample meets all the others."""

    embed: Callable[[Any, Any], Any]
    """`(model, batch)` to tensors with a row for each sample, alone or in a tuple or a dict."""
    loss: LossFunction
    """`(model, embeddings)` to their mean loss. Each tensor has the rows of all micro-batches."""

    def __call__(self, model: Any, batch: Any) -> Tensor | Loss:
        return self.loss(model, self.embed(model, batch))


class Turns:
    """Optimizers that take a step each in turn, each on a loss of its own, as in a GAN."""

    def __init__(self, *turns: tuple[Optimizer, LossFunction]) -> None:
        def fits(turn: Any) -> bool:
            is_pair = isinstance(turn, tuple) and len(turn) == 2
            return is_pair and isinstance(turn[0], Optimizer) and callable(turn[1])

        if not turns or not all(map(fits, turns)):
            raise UsageError("flockstep.Turns takes pairs: Turns((optimizer, loss), ...)")
        self.turns = turns

    def __call__(self, model: Any, batch: Any) -> Tensor | Loss:
        """Evaluation measures the first loss."""
        return self.turns[0][1](model, batch)

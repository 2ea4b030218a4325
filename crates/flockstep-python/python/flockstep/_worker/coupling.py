"""The gradient of a contrastive loss over a whole step, one micro-batch at a time.

A first pass embeds every micro-batch of the step and keeps no graph. The loss over all those
embeddings gives each of them a gradient. The second pass embeds one micro-batch again, with the
same random numbers, and goes backward from its share of that gradient.

Every worker that has a lease makes the whole first pass, so none depends on another.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._loss import Contrastive, Loss, LossFunction
from flockstep._worker import nested
from flockstep._worker.feed.source import Order
from flockstep._worker.measure import scalar


@dataclass(frozen=True)
class _FirstPass:
    embeddings: Any
    loss: Loss
    rows: list[int]
    gradients: list[tuple[Tensor, ...] | None]
    """For each tensor of the embeddings, its micro-batches' shares."""


class Coupling:
    def __init__(self, running: Callable[[int], AbstractContextManager[object]]) -> None:
        """`running` gives the context of the user's code, for a seed."""
        self._running = running
        self._whole: list[Order] = []
        self.forget()

    def forget(self) -> None:
        """After a change to the state."""
        self._first: _FirstPass | None = None

    def couple(self, whole: list[Order]) -> None:
        if whole != self._whole:
            self._whole, self._first = whole, None

    def loss(
        self, given: Contrastive, model: Any, order: Order, embed: Callable[[Order], Any]
    ) -> LossFunction:
        """A loss for the micro-batch of `order`, which has its share of the step's gradient."""
        if not self._whole:
            return given
        self._first = first = self._first or self._first_pass(given, model, embed)
        index = self._whole.index(order)

        def share(model: Any, batch: Any) -> Loss:
            pairs = zip(nested.leaves(given.embed(model, batch)), first.gradients, strict=True)
            terms = [(own * parts[index]).sum() for own, parts in pairs if parts is not None]
            if index == 0:
                # What the loss has of the model itself, such as a temperature, counts once.
                terms.append(_mean(self._over_all(given, model, first.embeddings)))
            zero = sum(term.float() - term.detach() for term in terms)
            mean = _mean(first.loss) + zero * sum(first.rows) / first.rows[index]
            return Loss(mean=mean, count=first.rows[index], metrics=first.loss.metrics)

        return share

    def _first_pass(
        self, given: Contrastive, model: Any, embed: Callable[[Order], Any]
    ) -> _FirstPass:
        parts = [nested.detached(embed(order)) for order in self._whole]
        rows = [_rows(part) for part in parts]
        embeddings = nested.combine(parts, torch.cat)
        live = nested.transform(
            embeddings, lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point())
        )
        loss = self._over_all(given, model, live)
        wanted = [leaf for leaf in nested.leaves(live) if leaf.requires_grad]
        if wanted and (mean := _mean(loss)).requires_grad:
            torch.autograd.backward(mean, inputs=wanted)
        gradients = [None if x.grad is None else x.grad.split(rows) for x in nested.leaves(live)]
        kept = Loss(mean=_mean(loss).detach(), count=1, metrics=nested.detached(loss.metrics))
        return _FirstPass(embeddings, kept, rows, gradients)

    def _over_all(self, given: Contrastive, model: Any, embeddings: Any) -> Loss:
        """As means."""
        with self._running(self._whole[0].seed ^ 1):
            loss = given.loss(model, embeddings)
        if not isinstance(loss, Loss):
            return Loss(mean=scalar(loss), count=1)
        by = 1 if loss.sum is None else loss.count
        mean = scalar(loss.mean if loss.sum is None else loss.sum) / by
        return Loss(mean=mean, count=1, metrics={k: v / by for k, v in loss.metrics.items()})


def _mean(loss: Loss) -> Tensor:
    return scalar(loss.mean)


def _rows(embeddings: Any) -> int:
    sizes = {x.shape[:1] if isinstance(x, Tensor) else () for x in nested.leaves(embeddings)}
    if len(sizes) != 1 or not (size := sizes.pop()) or not size[0]:
        raise UsageError("a contrastive embed must return tensors that have a row for each sample")
    return size[0]

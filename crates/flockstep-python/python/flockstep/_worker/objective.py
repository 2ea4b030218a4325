"""Which loss a step has, and which parameters that trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from flockstep._loss import Contrastive, LossFunction, Turns
from flockstep._optimizers import parameters_of
from flockstep._worker.divisors import Scales
from flockstep._workload import Workload


@dataclass
class Turn:
    loss: LossFunction
    resting: list[Tensor]
    """The parameters of the other optimizers."""
    scales: Scales = field(default_factory=Scales)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Within it, the resting parameters get no gradient."""
        resting = [parameter for parameter in self.resting if parameter.requires_grad]
        for parameter in resting:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_()


class Objective:
    def __init__(self, workload: Workload) -> None:
        given = workload.loss
        pairs = given.turns if isinstance(given, Turns) else ((workload.optimizer, given),)
        everything = _held(workload.optimizer)
        self.turns = [Turn(loss, list(everything - _held(optimizer))) for optimizer, loss in pairs]
        self.is_coupled = any(isinstance(turn.loss, Contrastive) for turn in self.turns)

    def of(self, step: int) -> Turn:
        return self.turns[(step - 1) % len(self.turns)]

    def modules(self) -> list[nn.Module]:
        losses = [turn.loss for turn in self.turns]
        inner = [f for one in losses if isinstance(one, Contrastive) for f in (one.embed, one.loss)]
        return [one for one in losses + inner if isinstance(one, nn.Module)]

    def compile(self, wrap: Callable[[Any], Any]) -> None:
        for turn in self.turns:
            if isinstance(turn.loss, Contrastive):
                turn.loss = replace(turn.loss, embed=wrap(turn.loss.embed))
            else:
                turn.loss = wrap(turn.loss)


def _held(optimizer: Any) -> set[Tensor]:
    return set(parameters_of(optimizer))

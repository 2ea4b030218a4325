"""What a bare mean was divided by, so that a step can weigh its micro-batches as one batch would.

Torch's losses keep their divisor for the backward pass: the targets that are not ignored, or the
sum of their classes' weights. It is read from the top of the graph, with no wait for the device.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MEAN, _SUM = 1, 2
_BY_TARGET = {"NllLoss", "NllLoss2D"}
_BY_ELEMENT = {
    "MseLoss",
    "SmoothL1Loss",
    "HuberLoss",
    "SoftMarginLoss",
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
}
# A loss's terms lie beneath these.
_LINEAR = {"Add", "Sub", "Mul", "Neg", "ToCopy", "Clone", "View", "UnsafeView"}
_LINEAR |= {"Squeeze", "Unsqueeze", "Stack", "NanToNum"}
_GATHERING = {"Stack", "Unsqueeze"}
_LOSSES = {
    functional.cross_entropy,
    functional.nll_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.soft_margin_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
}

Weight = float | Tensor


@dataclass(frozen=True)
class Term:
    kind: str
    divisor: Weight
    has_class_weights: bool = False

    @property
    def is_loss(self) -> bool:
        """Any other mean may be a regulariser, or a statistic of its micro-batch."""
        return self.kind in _BY_TARGET or self.kind in _BY_ELEMENT


def terms(loss: Tensor) -> list[Term]:
    """The means that `loss` is a sum of."""
    found, seen, ahead = [], set(), list[Any]([loss.grad_fn])
    while ahead:
        if (node := ahead.pop()) is None or node in seen:
            continue
        seen.add(node)
        kind, inputs = _kind(node), [following for following, _ in node.next_functions]
        if kind in _LINEAR or _gathers_scalars(node):
            ahead += reversed(inputs)
        elif kind == "Div" and not any(inputs[1:]) and _is_sum(inputs[0]):
            found.append(Term(kind, node._saved_other))
        elif kind == "Div":
            ahead.append(inputs[0])
        elif kind == "Mean":
            found.append(Term(kind, node._saved_self_sym_numel))
        elif kind in _BY_TARGET and node._saved_reduction == _MEAN:
            found.append(Term(kind, node._saved_total_weight, node._saved_weight is not None))
        elif kind in _BY_ELEMENT and node._saved_reduction == _MEAN:
            found.append(Term(kind, node._saved_self.numel()))
    return found


class Recorder(TorchFunctionMode):
    """Finds the terms where there is no graph, by giving one to each of torch's losses alone."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[Term] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in _LOSSES or not args or torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        with torch.enable_grad():
            loss = func(args[0].detach().requires_grad_(), *args[1:], **kwargs or {})
        self.terms += terms(loss)
        return loss.detach()


class Scales:
    """Turns divisors into weights, in units of a sample of the run's first micro-batch."""

    def __init__(self) -> None:
        self._firsts: dict[tuple[str, int], float] = {}
        self._samples = 0

    def learn(self, found: list[Term], samples: int) -> None:
        """Does nothing after its first call."""
        if not self._samples:
            self._samples = samples
            self._firsts = {key: float(term.divisor) or samples for key, term in _keyed(found)}

    def weigh(self, found: list[Term], samples: int) -> tuple[Weight, float | Tensor]:
        """A micro-batch's weight, and whether its terms call for different ones."""
        main = [(key, term) for key, term in _keyed(found) if term.is_loss or len(found) == 1]
        if found and not main:
            return self._weigh_by_any(found, samples)
        weights = []
        for key, term in main:
            first = self._firsts.get(key, self._samples)
            # A term that does not shrink with its micro-batch is about the weights, not the data.
            is_fixed = not isinstance(term.divisor, Tensor) and term.divisor == first
            if first and not (is_fixed and samples != self._samples):
                weights.append(_scaled(term.divisor, first / self._samples))
        if not weights:
            return float(samples), False
        conflict: Any = False
        for other in weights[1:]:
            conflict = conflict | _differ(other, weights[0])
        return weights[0], conflict

    def _weigh_by_any(self, found: list[Term], samples: int) -> tuple[Weight, float | Tensor]:
        """With none of torch's losses, a term decides that is neither per sample nor constant."""
        weight: Any = float(samples)
        conflict: Any = False
        for key, term in _keyed(found):
            if first := self._firsts.get(key):
                own = _scaled(term.divisor, first / self._samples)
                decides = _differ(own, samples) & _differ(own, self._samples)
                conflict = conflict | (decides & _differ(weight, samples) & _differ(weight, own))
                weight = decides * own + (decides ^ True) * weight
        return weight, conflict


def _differ(left: Weight, right: Weight) -> Any:
    return (left - right) ** 2 > 1e-8 * right**2


def _scaled(divisor: Weight, unit: float) -> Weight:
    if not isinstance(divisor, Tensor):
        return divisor / unit
    divisor = divisor.detach().reshape(()).float()
    return divisor if unit == 1 else divisor / unit


def _keyed(found: list[Term]) -> Iterator[tuple[tuple[str, int], Term]]:
    counts = Counter[str]()
    for term in found:
        counts[term.kind] += 1
        yield (term.kind, counts[term.kind]), term


def _kind(node: Any) -> str:
    kind, _, overload = type(node).__name__.partition("Backward")
    # The other forms of these work along a dimension, or round.
    return "" if kind in ("Mean", "Sum", "Div") and overload != "0" else kind


def _gathers_scalars(node: Any) -> bool:
    """Whether it adds up losses, and not the elements of one."""
    if _kind(node) not in ("Sum", "Mean"):
        return False
    sizes = tuple(node._saved_self_sym_sizes)
    return not sizes or (len(sizes) == 1 and _kind(node.next_functions[0][0]) in _GATHERING)


def _is_sum(node: Any) -> bool:
    if _gathers_scalars(node):
        return False
    if _kind(node) == "Neg":
        node = node.next_functions[0][0]
    return _kind(node) == "Sum" or getattr(node, "_saved_reduction", None) == _SUM

"""Where in the run the user's code is being called."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from flockstep._errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Update:
    """What `after_step` may know of its step. It is the same on every replica."""

    loss: float
    metrics: Mapping[str, float]
    """The means of each `Loss`'s metrics."""
    notes: Sequence[Any]
    """Each `Loss`'s notes, in the order of the micro-batches."""
    rate: float | None
    """The learning rate that the first group was stepped with."""
    grad_norm: float
    """The L2 norm of the mean gradient, before clipping."""
    ends_epoch: bool
    _logs: dict[str, dict[str, float]] | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Context:
    """A place in the run. It holds no rank and no worker count."""

    step: int
    """The step being computed, from 1. In evaluation and `export`, the latest that was applied."""
    epoch: int
    """The epochs completed before that step."""
    micro_batch: int = 0
    """In the loss and the training data, the index of the micro-batch in its step."""
    update: Update | None = None
    """Set in `after_step`."""


_current: Context | None = None


def context() -> Context:
    """The step and the epoch, inside a dataset, `collate`, a loss, `after_step` or `export`."""
    if _current is None:
        raise RuntimeError("flockstep.context() has a value only while Flockstep calls your code")
    return _current


def log(values: Mapping[str, SupportsFloat], *, evaluation: bool = False) -> None:
    """Adds `values` to the journal and the charts, from `after_step`.

    Those of an `evaluation` that `after_step` has made itself are shown as the run's own would be.
    """
    if _current is None or _current.update is None:
        raise UsageError(
            "flockstep.log works only in after_step. A loss may be run twice or on any worker, "
            "so it reports its values with flockstep.Loss(metrics=...)"
        )
    if (logs := _current.update._logs) is None:
        raise UsageError("flockstep.log needs --mode sync, in which all replicas make every step")
    logs["evaluation" if evaluation else "logs"].update(numbers("flockstep.log", values))


def numbers(source: str, values: Any) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise UsageError(f"{source}: expected a dict of numbers, not a {type(values).__name__}")
    found = {}
    for name, value in values.items():
        try:
            found[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"{source}: {name} must be one number, not {value!r:.80}") from None
    return found


@contextmanager
def at(step: int, epoch: int, micro_batch: int = 0, update: Update | None = None) -> Iterator[None]:
    global _current
    outer = _current
    _current = Context(step=step, epoch=epoch, micro_batch=micro_batch, update=update)
    try:
        yield
    finally:
        _current = outer

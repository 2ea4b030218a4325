"""Changes by a hook that would make the result depend on the cluster, and are refused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from flockstep._errors import UsageError

# Where a dataset or a collator keeps the others that it is made of.
_PARTS = ["dataset", "datasets", "transform", "transforms", "target_transform", "data_collator"]


@contextmanager
def same_data(*makers: object) -> Iterator[None]:
    """Batches are made ahead of their step, and in other processes, where no hook has run."""
    before = list(_settings(makers))
    yield
    for owner, name, value in before:
        if (now := getattr(owner, name, None)) is not value and now != value:
            raise UsageError(
                f"Flockstep cannot honour a hook that changes {type(owner).__name__}.{name} of the "
                "training data. Have the data ask flockstep.context() for the epoch or the step"
            )


@contextmanager
def same_training(what: str, model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """For a call that only one replica makes."""

    def marks() -> tuple[list[Any], list[Any]]:
        groups = [{k: v for k, v in g.items() if _is_setting(v)} for g in optimizer.param_groups]
        return groups, [(p._version, p.requires_grad) for p in model.parameters()]

    before = marks()
    yield
    if marks() != before:
        raise UsageError(
            f"{what} changes the model or the optimizer, and also asks for the time or for which "
            "process it is in, so only one worker runs it. Make it two callbacks"
        )


def _settings(makers: Sequence[object]) -> Iterator[tuple[object, str, Any]]:
    ahead, seen = list(makers), set[int]()
    while ahead:
        if id(owner := ahead.pop()) in seen or not hasattr(owner, "__dict__"):
            continue
        seen.add(id(owner))
        for name, value in {**vars(type(owner)), **vars(owner)}.items():
            if name in _PARTS and name in vars(owner):
                ahead += value if isinstance(value, list | tuple) else [value]
                yield owner, name, value
            elif _is_setting(value):
                yield owner, name, value


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return len(value) <= 8 and all(map(_is_setting, value))
    return isinstance(value, int | float | str)

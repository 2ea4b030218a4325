"""Several optimizers as one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from flockstep._errors import UsageError


class Optimizers(Optimizer):
    """Optimizers for separate parts of a model. Its groups are theirs, in order."""

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(one, Optimizer) for one in optimizers):
            raise UsageError("flockstep.Optimizers takes optimizers: Optimizers(first, second)")
        self.optimizers, self.defaults = optimizers, {}
        held = parameters_of(self)
        if len(set(held)) < len(held):
            raise UsageError("flockstep.Optimizers: two of the optimizers hold the same parameter")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for one in self.optimizers for group in one.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {p: state for one in self.optimizers for p, state in one.state.items()}

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        """Steps those that have a gradient."""
        for one in self.optimizers:
            if any(p.grad is not None for p in parameters_of(one)):
                one.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for one in self.optimizers:
            one.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """In torch's form, with the parameters numbered through all the optimizers."""
        whole: dict[str, Any] = {"state": {}, "param_groups": [], "others": []}
        first = 0
        for one in self.optimizers:
            own = dict(one.state_dict())
            state, groups = _renumbered(own.pop("state"), own.pop("param_groups"), first)
            whole["state"] |= state
            whole["param_groups"] += groups
            whole["others"].append(own)
            first += sum(len(group["params"]) for group in groups)
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        remaining, first = iter(state_dict["param_groups"]), 0
        for one, others in zip(self.optimizers, state_dict["others"], strict=True):
            own = [next(remaining) for _ in one.param_groups]
            state, groups = _renumbered(state_dict["state"], own, -first)
            one.load_state_dict({"state": state, "param_groups": groups, **others})
            first += sum(len(group["params"]) for group in groups)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def members(optimizer: Optimizer) -> tuple[Optimizer, ...]:
    if not isinstance(optimizer, Optimizers):
        return (optimizer,)
    return tuple(member for one in optimizer.optimizers for member in members(one))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order in which its `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _renumbered(
    state: dict[int, Any], groups: list[dict[str, Any]], by: int
) -> tuple[dict[int, Any], list[dict[str, Any]]]:
    """The `groups`, and their parameters' share of the `state`."""
    own = {n + by: state[n] for group in groups for n in group["params"] if n in state}
    return own, [group | {"params": [n + by for n in group["params"]]} for group in groups]

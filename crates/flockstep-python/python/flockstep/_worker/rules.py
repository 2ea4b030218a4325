"""Finds the rule by which each buffer gets the value that one large batch would give it.

A micro-batch is run whole and in halves, and the rule is the one that makes the whole's value of
the halves'. A statistic that fits none, such as a variance, is of one micro-batch by its nature.
It is known by being the same for a half as for that half twice over, and gets the mean.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from flockstep._errors import UsageError
from flockstep._worker.buffers import RULES, Rule, no_rule
from flockstep._worker.inventory import Inventory, Site

_OBSERVED = {"min_val": "min", "max_val": "max", "scale": "first", "zero_point": "first"}


@dataclass(frozen=True)
class Values:
    """A buffer's values in the experiments, from one start or from several end to end."""

    old: Tensor
    whole: Tensor
    reseeded: Tensor
    """The whole with other random numbers, which shows how closely a rule can fit."""
    left: Tensor
    right: Tensor
    left_twice: Tensor
    right_twice: Tensor


def known(inventory: Inventory, named: Mapping[str, str]) -> dict[str, Rule]:
    """The rules that the user has `named`, and those of torch's own modules."""
    sites = inventory.averaged | inventory.exact
    rules = {name: rule for name, site in sites.items() if (rule := _of_torch(site))}
    for pattern, rule in named.items():
        if not (names := [name for name in sites if fnmatchcase(name, pattern)]):
            raise UsageError(f"buffers= names {pattern}, but the model saves no such buffer")
        for name in names:
            if rule not in (possible := _possible(name, inventory)):
                raise UsageError(f"buffers=: the rule of {name} must be {' or '.join(possible)}")
            rules[name] = rule
    return {name: Rule(rule) for name, rule in rules.items() if sites[name].get().numel()}


def usual(name: str, inventory: Inventory) -> Rule:
    """For a buffer that every micro-batch changes alike."""
    if name in inventory.averaged:
        return Rule("mean")
    return Rule("first" if inventory.exact[name].get().is_floating_point() else "max")


def fit(name: str, values: Values, inventory: Inventory) -> Rule:
    old, whole, left, right = values.old, values.whole, values.left, values.right
    if _is_alike(values) or left.isnan().any():
        return usual(name, inventory)
    tolerance = _rounding(values) + 3 * _distance(whole, values.reseeded)

    # Under a sum, the halves hold the decayed old value once more than the whole does.
    is_float, squares = name in inventory.averaged, float(old.square().sum())
    decay = float((left + right - whole) @ old) / squares if is_float and squares else 1.0
    decay = round(decay, 5) if 0 <= decay <= 1 else float(decay > 0)
    makers: dict[Rule, Callable[[Tensor, Tensor], Tensor]] = {
        Rule("mean", by_samples=True): lambda first, second: (first + second) / 2,
        Rule("max"): torch.maximum,
        Rule("min"): torch.minimum,
        Rule("sum", decay): lambda first, second: first + second - decay * old,
    }
    cases = (
        (left, right, whole),
        (left, left, values.left_twice),
        (right, right, values.right_twice),
    )
    errors = {
        rule: max(_distance(make(first, second), both) for first, second, both in cases)
        for rule, make in makers.items()
        if rule.name in _possible(name, inventory)
    }
    if errors[best := min(errors, key=errors.__getitem__)] <= tolerance:
        return best
    spread = max(_distance(left, old), _distance(left, right))
    if is_float and _distance(values.left_twice, left) <= spread / 2:
        return Rule("mean")
    raise no_rule(name, "changes with the data")


def fit_all(experiments: Mapping[str, Values], inventory: Inventory) -> dict[str, Rule]:
    found = {name: fit(name, values, inventory) for name, values in experiments.items()}
    sites = inventory.averaged | inventory.exact
    counting = {sites[name].module for name, rule in found.items() if rule.name == "sum"}
    for name, rule in found.items():
        is_statistic = rule == Rule("mean") and not _is_alike(experiments[name])
        # One that is kept beside a count is of all samples so far, and not of a micro-batch.
        if is_statistic and sites[name].module in counting:
            raise no_rule(name, "depends on a count")
    return found


def derived(model: nn.Module) -> Callable[[], None]:
    """What sets the scales of quantisation from the ranges that a whole step has observed."""
    fakes: list[Any] = [
        m for m in model.modules() if _observes(m) and hasattr(m, "observer_enabled")
    ]

    def derive() -> None:
        for fake in fakes:
            if fake.observer_enabled.any() and isinstance(getattr(fake, "scale", None), Tensor):
                scale, zero_point = fake.calculate_qparams()
                fake.scale.copy_(scale)
                fake.zero_point.copy_(zero_point)

    return derive


def _rounding(values: Values) -> float:
    size = float(values.whole.nan_to_num(0, 0, 0).norm())
    return 1e-3 * _distance(values.whole, values.old.nan_to_num(0, 0, 0)) + 1e-6 * size


def _is_alike(values: Values) -> bool:
    halves = values.left, values.right
    return max(_distance(half, values.whole) for half in halves) <= _rounding(values)


def _of_torch(site: Site) -> str | None:
    if isinstance(site.module, nn.modules.batchnorm._NormBase):
        statistics = {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "max"}
        return statistics.get(site.attribute)
    return _OBSERVED.get(site.attribute) if _observes(site.module) else None


def _observes(module: nn.Module) -> bool:
    return hasattr(type(module), "calculate_qparams")


def _possible(name: str, inventory: Inventory) -> Collection[str]:
    if name in inventory.averaged:
        return RULES
    buffer = inventory.exact[name].get()
    has_no_sum = buffer.is_floating_point() or buffer.dtype == torch.bool
    return [rule for rule in RULES if rule != "mean" and not (has_no_sum and rule == "sum")]


def _distance(left: Tensor, right: Tensor) -> float:
    return float(torch.where(left == right, 0, left - right).nan_to_num(0, 1e30, 1e30).norm())

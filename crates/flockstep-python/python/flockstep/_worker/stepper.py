"""The optimizer and its schedule.

Invariants:
- The rate of a step depends on its number alone. The schedule catches up over skipped steps.
- Loading keeps a state's digest, whatever hyperparameters the workload was built with. Those take
  effect at the next step, and the schedule is replayed with them.
- A patched rate holds only within `optimizer.step()`, so it is never in the state.
"""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from flockstep._errors import UsageError
from flockstep._workload import Workload


class Stepper:
    def __init__(self, workload: Workload, rate: object) -> None:
        """`rate` is the workload's setting `lr`, if it has read one."""
        self._optimizer = workload.optimizer
        if needs := _required(self._optimizer.step):
            raise UsageError(
                f"{type(self._optimizer).__name__} cannot be used, as its step needs {needs}: "
                "Flockstep computes each gradient once, and then calls step()"
            )
        self._scheduler = _scheduler(workload)
        self._scheduled = 0
        # The hyperparameters as the workload was built, and those that the state started from.
        built = {"groups": self._groups(), "scheduler": self._schedule()}
        self._built: dict[str, Any] = copy.deepcopy(built)
        self._origin = self._built
        self._stepped = False
        groups = self._built["groups"]
        peak = "max_lr" if isinstance(self._scheduler, OneCycleLR) else "initial_lr"
        rates = [rate, *(group.get(peak, group.get("lr")) for group in groups)]
        usable = [float(r) for r in rates if isinstance(r, int | float | Tensor) and r > 0]
        settable = usable and all(group.get("lr") is not None for group in groups)
        self.base_rate = usable[0] if settable else None
        """What a patched rate takes the place of."""

    def settle(self) -> None:
        """Moves the state that an optimizer made at its construction to its parameters' device."""
        if self._optimizer.state:
            self._load_optimizer(self._optimizer.state_dict())

    def step(self, step: int, gradients: Mapping[Tensor, Tensor], rate: float | None) -> None:
        """Applies `gradients`, which have their parameters' strides and may be borrowed."""
        if self._origin is not self._built:
            self._rebase()
        self._stepped = True
        self._advance(step - 1)
        self._refresh()
        sparse = isinstance(self._optimizer, torch.optim.SparseAdam)
        for parameter, gradient in gradients.items():
            own = gradient.to(parameter.dtype)
            parameter.grad = own.to_sparse(1) if sparse else own
        with self._at_rate(rate):
            self._optimizer.step()
        for parameter, gradient in gradients.items():
            parameter.grad = None
            if type(self._optimizer).__module__.partition(".")[0] != "torch":
                _unalias(self._optimizer.state.get(parameter, {}), gradient)
        self._advance(step)

    def state_dict(self) -> dict[str, Any]:
        schedule = {"steps": self._scheduled, "state": self._schedule(), "origin": self._origin}
        optimizer = self._optimizer.state_dict()
        if not self._stepped:
            # A replica that was built with other settings has the same state, until it steps.
            return {"optimizer": {**optimizer, "param_groups": None}, "schedule": None}
        return {"optimizer": optimizer, "schedule": schedule}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        optimizer, schedule = state["optimizer"], state["schedule"]
        self._stepped = schedule is not None
        if schedule is None:
            built = copy.deepcopy(self._built)
            own = zip(self._optimizer.state_dict()["param_groups"], built["groups"], strict=True)
            groups = [first | {"params": now["params"]} for now, first in own]
            optimizer = {**optimizer, "param_groups": groups}
            schedule = {"steps": 0, "state": built["scheduler"], "origin": self._built}
        self._load_optimizer(optimizer)
        self._scheduled, self._origin = schedule["steps"], schedule["origin"]
        if (self._scheduler is None) != (schedule["state"] is None):
            raise UsageError("lr_scheduler= cannot be added to a run, or taken from it")
        if self._scheduler is not None:
            self._scheduler.load_state_dict(schedule["state"])

    @contextmanager
    def _at_rate(self, rate: float | None) -> Iterator[None]:
        if rate is None or self.base_rate is None:
            yield
            return
        scheduled = [(group, group["lr"]) for group in self._optimizer.param_groups]
        for group, own in scheduled:
            group["lr"] = rate * (own / self.base_rate)
        try:
            yield
        finally:
            for group, own in scheduled:
                group["lr"] = own

    def _refresh(self) -> None:
        """A schedule's function was called after the last step. A patch may have come since."""
        if type(scheduler := self._scheduler) is LambdaLR:
            parts = self._optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas
            for group, base, function, wrote in zip(*parts, scheduler.get_last_lr(), strict=True):
                # Any other rate is one that `after_step` has set.
                if group["lr"] == wrote:
                    group["lr"] = base * function(scheduler.last_epoch)

    def _load_optimizer(self, saved: Mapping[str, Any]) -> None:
        optimizer = self._optimizer
        # Torch casts the state to each parameter's type and ignores its strides. That is undone.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            optimizer.load_state_dict(dict(saved))
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for index, parameter in enumerate(parameters):
            for key, value in saved["state"].get(index, {}).items():
                state = optimizer.state[parameter]
                if not isinstance(value, Tensor):
                    state[key] = value if isinstance(value, str) else state[key]
                elif value.shape == parameter.shape and not parameter.is_contiguous():
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif value.dtype != state[key].dtype:
                    state[key] = value.to(state[key].device)

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self._optimizer.param_groups
        ]

    def _schedule(self) -> dict[str, Any] | None:
        if self._scheduler is None:
            return None
        # A function is code, which the workload's own function builds again.
        state = self._scheduler.state_dict()
        return {key: value for key, value in state.items() if not callable(value)}

    def _advance(self, steps: int) -> None:
        # OneCycleLR refuses to go past its end, so a run that trains on keeps its last rate.
        steps = min(steps, (getattr(self._scheduler, "total_steps", None) or steps + 1) - 1)
        while self._scheduler is not None and self._scheduled < steps:
            self._scheduler.step()
            self._scheduled += 1

    def _rebase(self) -> None:
        """Follows the built hyperparameters, where they are not those that the state came from."""
        origin, self._origin = self._origin, self._built
        if _same(origin, self._built):
            return
        built = copy.deepcopy(self._built)
        groups = zip(self._optimizer.param_groups, origin["groups"], built["groups"], strict=True)
        for group, old, new in groups:
            group.update({k: v for k, v in new.items() if not _same(old.get(k), v)})
            if self._scheduler is not None:
                group["lr"] = new["lr"]
        if self._scheduler is not None:
            self._scheduler.load_state_dict(built["scheduler"])
            self._scheduled = 0


def _scheduler(workload: Workload) -> LRScheduler | None:
    given = workload.lr_scheduler
    # A replica that was healed or resumed has rightly never stepped its optimizer.
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
    if given is None:
        return None
    if callable(given):
        return LambdaLR(workload.optimizer, given)
    name = type(given).__name__
    if not all(hasattr(given, method) for method in ("step", "state_dict", "load_state_dict")):
        raise UsageError(f"lr_scheduler= must be a torch scheduler or a function, not a {name}")
    if needs := "a metric" if isinstance(given, ReduceLROnPlateau) else _required(given.step):
        raise UsageError(
            f"{name} cannot be used, as its step needs {needs}: give a scheduler that steps "
            "with no argument, or a function from completed steps to a multiplier"
        )
    if getattr(given, "optimizer", workload.optimizer) is not workload.optimizer:
        raise UsageError(f"the {name} was made for another optimizer than the workload's")
    return given


def _required(method: Any) -> str:
    """The arguments that `method` cannot be called without, in words."""
    return " and ".join(
        f"`{p.name}`"
        for p in inspect.signature(method).parameters.values()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if p.name != "self"
    )


def _unalias(state: dict[str, Any], gradient: Tensor) -> None:
    """Copies what an optimizer has kept of the buffer, which the runtime is about to reuse."""
    borrowed = gradient.untyped_storage().data_ptr()
    for key, value in state.items():
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() == borrowed:
            state[key] = value.clone()


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_same, left, right))
    if hasattr(left, "tolist") and hasattr(right, "tolist"):
        return _same(left.tolist(), right.tolist())
    return bool(left == right)

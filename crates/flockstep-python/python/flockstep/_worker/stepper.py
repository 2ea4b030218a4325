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
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from flockstep._errors import UsageError
from flockstep._worker.buffers import bits
from flockstep._worker.inventory import Inventory
from flockstep._worker.masters import Masters
from flockstep._worker.optimizers import Hidden
from flockstep._workload import Workload

# A rate below this share of the peak moves no weight. So many steps of a schedule are tried.
_DEAD, _TRIED = 1e-8, 4000


class Stepper:
    def __init__(
        self, workload: Workload, inventory: Inventory, masters: Masters, rate: object
    ) -> None:
        """`rate` is the workload's setting `lr`, if it has read one."""
        self._optimizer = workload.optimizer
        if needs := _required(self._optimizer.step):
            raise UsageError(
                f"{type(self._optimizer).__name__} cannot be used, as its step needs {needs}: "
                "Flockstep computes each gradient once, and then calls step()"
            )
        self._masters, self._inventory = masters, inventory
        masters.widen(self._optimizer)
        # A schedule-free optimizer has modes, as a model does.
        self._has_modes = all(
            callable(getattr(self._optimizer, m, None)) for m in ("train", "eval")
        )
        self._set_mode("train")
        self._hidden, self._tells_hidden = Hidden(self._optimizer), False
        self._members = self._membership()
        self._scheduler, self._by_epoch = _scheduler(workload), workload.lr_interval == "epoch"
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
        self._masters.settle()
        hidden = self._hidden.state_dict()
        if hidden or self._optimizer.state:
            self._hidden.load(self._optimizer.state_dict(), hidden)

    def check_schedule(self, steps: int) -> None:
        """Refuses one that stops the training for most of its `steps`, as one for epochs does."""
        if self._scheduler is None or self._by_epoch:
            return
        # The copy shares the parameters and their state.
        rates, shared = list[float](), [*self.held(), self._optimizer.state]
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scheduler = copy.deepcopy(self._scheduler, {id(part): part for part in shared})
            for _ in range(min(steps, _TRIED)):
                rates.append(max(float(g["lr"]) for g in scheduler.optimizer.param_groups))
                scheduler.step()
        floor = _DEAD * max(rates, default=0)
        alive = max((step for step, rate in enumerate(rates, 1) if rate >= floor), default=0)
        if alive < len(rates) / 2:
            raise UsageError(
                f"lr_scheduler= is stepped after every step, and its rate is next to 0 from step "
                f'{alive + 1} of {steps}. If it counts epochs, add lr_interval="epoch"; otherwise '
                "stretch it over config.run.total_steps(train)"
            )

    def held(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    @contextmanager
    def stepped(
        self, update: Mapping[str, Any], gradients: Mapping[Tensor, Tensor]
    ) -> Iterator[None]:
        """Applies `gradients`, which may be borrowed. Within it they are still each `.grad`."""
        if self._origin is not self._built:
            self._rebase()
        self._stepped = self._tells_hidden = True
        self._advance(update["epoch"] if self._by_epoch else update["step"] - 1)
        self._refresh()
        with self._masters.in_place(), self._at_rate(update["rate"]):
            self._lend(gradients)
            self._optimizer.step()
        for optimizer in self._hidden.optimizers:
            if type(optimizer).__module__.partition(".")[0] != "torch":
                for parameter, gradient in gradients.items():
                    _unalias(optimizer.state.get(parameter, {}), gradient)
        if not self._by_epoch:
            self._advance(update["step"])
        yield
        for parameter in gradients:
            parameter.grad = None

    def show(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Gives the parameters back any gradient that the step has cleared."""
        self._lend({p: gradient for p, gradient in gradients.items() if p.grad is None})

    @contextmanager
    def for_inference(self) -> Iterator[None]:
        """Within it, the parameters are those that the optimizer means to be used."""
        if not self._has_modes:
            yield
            return
        # The way back rounds, so the weights for training are kept aside.
        kept = [(own, own.detach().clone()) for own in map(self._masters.of, self.held())]
        self._set_mode("eval")
        try:
            yield
        finally:
            self._set_mode("train")
            for own, values in kept:
                own.detach().copy_(values)
            self._masters.round()

    @property
    def infers_otherwise(self) -> bool:
        return self._has_modes

    def extras(self) -> dict[str, Any]:
        """The parts of the state that most runs lack."""
        members = self._membership()
        return {
            "hidden": self._hidden.state_dict() if self._tells_hidden else {},
            "groups": members if members != self._members else [],
        }

    def state_dict(self) -> dict[str, Any]:
        schedule = {"steps": self._scheduled, "state": self._schedule(), "origin": self._origin}
        optimizer = self._optimizer.state_dict()
        if not self._stepped:
            # A replica that was built with other settings has the same state, until it steps.
            return {"optimizer": {**optimizer, "param_groups": None}, "schedule": None}
        return {"optimizer": optimizer, "schedule": schedule}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        optimizer, schedule = state["optimizer"], state["schedule"]
        self._stepped, self._tells_hidden = schedule is not None, "hidden" in state
        self._regroup(state.get("groups", self._members))
        if schedule is None:
            built = copy.deepcopy(self._built)
            own = zip(self._optimizer.state_dict()["param_groups"], built["groups"], strict=True)
            groups = [first | {"params": now["params"]} for now, first in own]
            optimizer = {**optimizer, "param_groups": groups}
            schedule = {"steps": 0, "state": built["scheduler"], "origin": self._built}
        self._hidden.load(optimizer, state.get("hidden", {}))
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
            for group, base, function, wrote in zip(*parts, scheduler.get_last_lr(), strict=False):
                # Any other rate is one that `after_step` has set.
                if group["lr"] == wrote:
                    group["lr"] = base * function(scheduler.last_epoch)

    def _lend(self, gradients: Mapping[Tensor, Tensor]) -> None:
        sparse = {
            parameter
            for optimizer in self._hidden.optimizers
            if isinstance(optimizer, torch.optim.SparseAdam)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for parameter, gradient in gradients.items():
            own = _looked_up(gradient) if parameter in sparse else gradient
            parameter.grad = own.to(parameter.dtype)

    def _set_mode(self, mode: str) -> None:
        if self._has_modes:
            with self._masters.in_place():
                getattr(self._optimizer, mode)()

    def _membership(self) -> list[list[str]]:
        """The names of each group's parameters."""
        inventory = self._inventory
        names = {id(p): name for name, p in (inventory.parameters | inventory.frozen).items()}
        return [[names[id(p)] for p in group["params"]] for group in self._optimizer.param_groups]

    def _regroup(self, members: list[list[str]]) -> None:
        """Follows an `after_step` that has given the optimizer further parameters."""
        if members != self._membership():
            named, groups = (
                self._inventory.parameters | self._inventory.frozen,
                self._optimizer.param_groups,
            )
            del groups[len(members) :]
            groups += [dict(self._optimizer.defaults) for _ in members[len(groups) :]]
            for group, names in zip(groups, members, strict=True):
                group["params"] = [named[name] for name in names]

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
        groups = zip(self._optimizer.param_groups, origin["groups"], built["groups"], strict=False)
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


def _looked_up(gradient: Tensor) -> Tensor:
    """The rows that are not all -0.0, as a sparse tensor."""
    absent = bits(torch.tensor(-0.0, dtype=gradient.dtype)).item()
    rows = (bits(gradient) != absent).reshape(len(gradient), -1).any(1).nonzero()[:, 0]
    return torch.sparse_coo_tensor(
        rows[None], gradient[rows], gradient.shape, check_invariants=False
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

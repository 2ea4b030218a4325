"""The optimizer and its schedule.

Invariants:
- The rate of a step depends on its number alone. The schedule catches up over skipped steps.
- Loading keeps a state's digest, whatever hyperparameters the workload was built with. Those take
  effect at the next step, and the schedule is replayed with them.
- A patched rate holds only within `optimizer.step()`, so it is never in the state.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flockstep._errors import UsageError
from flockstep._optimizers import Optimizers, members, parameters_of
from flockstep._worker.buffers import bits
from flockstep._worker.inventory import Inventory
from flockstep._worker.masters import Masters
from flockstep._worker.optimizers import Hidden
from flockstep._worker.schedule import Schedule, required
from flockstep._workload import Workload


class Stepper:
    def __init__(
        self, workload: Workload, inventory: Inventory, masters: Masters, rate: object
    ) -> None:
        """`rate` is the workload's setting `lr`, if it has read one."""
        self._optimizer = workload.optimizer
        for one in members(self._optimizer):
            if needs := required(one.step):
                raise UsageError(
                    f"{type(one).__name__} cannot be used, as its step needs {needs}: "
                    "Flockstep computes each gradient once, and then calls step()"
                )
        self._masters, self._inventory = masters, inventory
        masters.widen(self._optimizer)
        # A schedule-free optimizer has modes, as a model does.
        self._modal = [
            one
            for one in members(self._optimizer)
            if all(callable(getattr(one, mode, None)) for mode in ("train", "eval"))
        ]
        self._set_mode("train")
        self._hidden, self._tells_hidden = Hidden(self._optimizer), False
        self._members = self._membership()
        self.schedule = Schedule(workload)
        # The hyperparameters as the workload was built, and those that the state started from.
        built = {"groups": self._groups(), "scheduler": self.schedule.schedulers()}
        self._built: dict[str, Any] = copy.deepcopy(built)
        self._origin = self._built
        self._stepped = False
        groups = self._built["groups"]
        rates = [rate, *(group.get(self.schedule.peak, group.get("lr")) for group in groups)]
        usable = [float(r) for r in rates if isinstance(r, int | float | Tensor) and r > 0]
        settable = usable and all(group.get("lr") is not None for group in groups)
        self.base_rate = usable[0] if settable else None
        """What a patched rate takes the place of."""
        self.rates: list[float] = []
        """Those of the groups in the latest step."""

    def settle(self) -> None:
        """Moves the state that an optimizer made at its construction to its parameters' device."""
        self._masters.settle()
        if self._hidden.state_dict() or self._optimizer.state:
            self.reload(self._optimizer.state_dict())

    def reload(self, saved: Mapping[str, Any]) -> None:
        """Loads the optimizer's `state_dict`, and keeps the rest of its state."""
        self._hidden.load(saved, self._hidden.state_dict())

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        if self.schedule.metric is not None:
            self._rebase()
            self.schedule.see(metrics[self.schedule.metric])

    def held(self) -> list[Tensor]:
        return parameters_of(self._optimizer)

    @contextmanager
    def stepped(
        self,
        update: Mapping[str, Any],
        gradients: Mapping[Tensor, Tensor],
        idle: Iterable[Optimizer],
    ) -> Iterator[None]:
        """Applies `gradients`, which may be borrowed. Within it they are still each `.grad`.

        The `idle` members of `flockstep.Optimizers` are stepped though they have none.
        """
        self._rebase()
        self._tells_hidden, schedule = True, self.schedule
        schedule.advance(update["epoch"] if schedule.by_epoch else update["step"] - 1)
        schedule.refresh()
        with self._masters.in_place(), self._at_rate(update["rate"]):
            groups = self._optimizer.param_groups
            self.rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
            self._lend(gradients)
            for optimizer in (self._optimizer, *idle):
                optimizer.step()
        for optimizer in self._hidden.optimizers:
            if type(optimizer).__module__.partition(".")[0] != "torch":
                for parameter, gradient in gradients.items():
                    _unalias(optimizer.state.get(parameter, {}), gradient)
        if not schedule.by_epoch:
            schedule.advance(update["step"])
        yield
        for parameter in gradients:
            parameter.grad = None

    def show(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Gives the parameters back any gradient that the step has cleared."""
        self._lend({p: gradient for p, gradient in gradients.items() if p.grad is None})

    @contextmanager
    def for_inference(self) -> Iterator[None]:
        """Within it, the parameters are those that the optimizer means to be used."""
        if not self._modal:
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
        return bool(self._modal)

    def extras(self) -> dict[str, Any]:
        """The parts of the state that most runs lack."""
        groups = self._membership()
        if groups != self._members and isinstance(self._optimizer, Optimizers):
            raise UsageError("the groups of flockstep.Optimizers cannot change during a run")
        return {
            "hidden": self._hidden.state_dict() if self._tells_hidden else {},
            "groups": groups if groups != self._members else [],
        }

    def state_dict(self) -> dict[str, Any]:
        schedule = self.schedule.state_dict() | {"origin": self._origin}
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
        self._origin = schedule["origin"]
        self.schedule.load_state_dict(schedule)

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
        for optimizer in self._modal:
            with self._masters.in_place():
                getattr(optimizer, mode)()

    def _membership(self) -> list[list[str]]:
        """The names of each group's parameters."""
        inventory = self._inventory
        names = {id(p): name for name, p in (inventory.parameters | inventory.frozen).items()}
        return [[names[id(p)] for p in group["params"]] for group in self._optimizer.param_groups]

    def _regroup(self, wanted: list[list[str]]) -> None:
        """Follows an `after_step` that has given the optimizer further parameters."""
        if wanted != self._membership():
            named = self._inventory.parameters | self._inventory.frozen
            groups = self._optimizer.param_groups
            del groups[len(wanted) :]
            groups += [dict(self._optimizer.defaults) for _ in wanted[len(groups) :]]
            for group, names in zip(groups, wanted, strict=True):
                group["params"] = [named[name] for name in names]

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self._optimizer.param_groups
        ]

    def _rebase(self) -> None:
        """Follows the built hyperparameters, where they are not those that the state came from."""
        origin, self._origin, self._stepped = self._origin, self._built, True
        if origin is self._built or _same(origin, self._built):
            return
        built = copy.deepcopy(self._built)
        groups = zip(self._optimizer.param_groups, origin["groups"], built["groups"], strict=False)
        for group, old, new in groups:
            group.update({k: v for k, v in new.items() if not _same(old.get(k), v)})
            if self.schedule:
                group["lr"] = new["lr"]
        self.schedule.replay(built["scheduler"])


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

"""The schedulers of the learning rate.

Invariant: their state follows from the steps that they have counted and the metrics that they have
seen, so it can be replayed with other hyperparameters.
"""

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau

from flockstep._errors import UsageError
from flockstep._optimizers import members, parameters_of
from flockstep._workload import Workload

# A rate below this share of the peak moves no weight. So many steps of a schedule are tried.
_DEAD, _TRIED = 1e-8, 4000


class Schedule:
    def __init__(self, workload: Workload) -> None:
        # A replica that was healed or resumed has rightly never stepped its optimizer.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        self._optimizer = workload.optimizer
        given: Any = workload.lr_scheduler
        listed = given if isinstance(given, Sequence) else [given]
        self._all = [self._usable(one) for one in listed if one is not None]
        self._plateaus = [one for one in self._all if isinstance(one, ReduceLROnPlateau)]
        self._counting = [one for one in self._all if one not in self._plateaus]
        self.by_epoch = workload.lr_interval == "epoch"
        self.metric = workload.lr_metric if self._plateaus else None
        self.peak = "max_lr" if OneCycleLR in map(type, self._all) else "initial_lr"
        """The key of a group's greatest rate."""
        self._steps = 0
        self._seen: list[tuple[int, float]] = []
        """Each metric, after the steps that had been counted by then."""

    def __bool__(self) -> bool:
        return bool(self._all)

    def check(self, steps: int) -> None:
        """Refuses one that stops the training for most of its `steps`, as one for epochs does."""
        for scheduler in [] if self.by_epoch else self._counting:
            rates = self._rates(scheduler, min(steps, _TRIED))
            floor = _DEAD * max(rates, default=0)
            alive = max((step for step, rate in enumerate(rates, 1) if rate >= floor), default=0)
            if alive < len(rates) / 2:
                raise UsageError(
                    "lr_scheduler= is stepped after every step, and its rate is next to 0 from "
                    f"step {alive + 1} of {steps}. If it counts epochs, add "
                    'lr_interval="epoch"; otherwise stretch it over config.run.total_steps(train)'
                )

    def advance(self, steps: int) -> None:
        # OneCycleLR refuses to go past its end, so a run that trains on keeps its last rate.
        ends = [(getattr(one, "total_steps", None) or steps + 1) - 1 for one in self._counting]
        while self._steps < min(steps, max(ends, default=0)):
            for scheduler, end in zip(self._counting, ends, strict=True):
                if self._steps < end:
                    scheduler.step()
            self._steps += 1

    def see(self, metric: float) -> None:
        self._seen.append((self._steps, metric))
        for scheduler in self._plateaus:
            scheduler.step(metric)

    def refresh(self) -> None:
        """A schedule's function was called after the last step. A patch may have come since."""
        for one in (one for one in self._counting if type(one) is LambdaLR):
            parts = one.optimizer.param_groups, one.base_lrs, one.lr_lambdas, one.get_last_lr()
            for group, base, function, wrote in zip(*parts, strict=False):
                # Any other rate is one that `after_step` has set.
                if group["lr"] == wrote:
                    group["lr"] = base * function(one.last_epoch)

    def schedulers(self) -> Any:
        """Their own state."""
        # A function is code, which the workload's own function builds again.
        states = [{k: v for k, v in s.state_dict().items() if not callable(v)} for s in self._all]
        return states[0] if len(states) == 1 else states or None

    def state_dict(self) -> dict[str, Any]:
        seen = {"seen": self._seen} if self._seen else {}
        return {"steps": self._steps, "state": self.schedulers(), **seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._seen = state["steps"], list(state.get("seen", []))
        states = [state["state"]] if isinstance(state["state"], Mapping) else state["state"] or []
        if len(states) != len(self._all):
            raise UsageError("lr_scheduler= cannot be added to a run, or taken from it")
        for scheduler, own in zip(self._all, states, strict=True):
            scheduler.load_state_dict(own)

    def replay(self, schedulers: Any) -> None:
        """Starts again from the state of the `schedulers`, and goes on to the last metric."""
        seen = self._seen
        self.load_state_dict({"steps": 0, "state": schedulers})
        for steps, metric in seen:
            self.advance(steps)
            self.see(metric)

    def _rates(self, scheduler: Any, steps: int) -> list[float]:
        # The copy shares the parameters and their state.
        shared: list[object] = [*parameters_of(self._optimizer)]
        shared += [one.state for one in members(self._optimizer)]
        rates = list[float]()
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scheduler = copy.deepcopy(scheduler, {id(part): part for part in shared})
            for _ in range(steps):
                rates.append(max(float(g["lr"]) for g in scheduler.optimizer.param_groups))
                scheduler.step()
        return rates

    def _usable(self, given: Any) -> Any:
        if callable(given):
            return LambdaLR(self._optimizer, given)
        name = type(given).__name__
        if not all(hasattr(given, method) for method in ("step", "state_dict", "load_state_dict")):
            raise UsageError(f"lr_scheduler= must be a torch scheduler or a function, not a {name}")
        if not isinstance(given, ReduceLROnPlateau) and (needs := required(given.step)):
            raise UsageError(
                f"{name} cannot be used, as its step needs {needs}: give a scheduler that steps "
                "with no argument or a function from completed steps to a multiplier, or step it "
                "in after_evaluation and list it in state="
            )
        own = getattr(given, "optimizer", self._optimizer)
        if own is not self._optimizer and own not in members(self._optimizer):
            raise UsageError(f"the {name} was made for another optimizer than the workload's")
        return given


def required(method: Any) -> str:
    """The arguments that `method` cannot be called without, in words."""
    return " and ".join(
        f"`{p.name}`"
        for p in inspect.signature(method).parameters.values()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if p.name != "self"
    )

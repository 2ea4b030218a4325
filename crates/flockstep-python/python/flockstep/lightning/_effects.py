"""What `training_step` does beside its loss: it logs, updates metrics and appends to lists.

Any worker may compute a micro-batch, and may compute it twice. So each such effect is undone at
once and goes in the micro-batch's notes. After the step, every replica plays all the notes back.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import data as reductions

from flockstep._adapters.appends import Appends, moved
from flockstep._errors import UsageError

_MERGES: dict[Any, Any] = {
    reductions.dim_zero_sum: torch.add,
    reductions.dim_zero_max: torch.maximum,
    reductions.dim_zero_min: torch.minimum,
}
_LOG_OPTIONS = ["prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"]


class Effects:
    def __init__(self, module: Any, read_later: set[str]) -> None:
        """`read_later` has the names that the hooks between two steps use."""
        self._module, self._appends = module, Appends(module, "training_step", read_later)
        self._metrics = {name: m for name, m in module.named_modules() if isinstance(m, Metric)}
        self._names = {id(metric): name for name, metric in self._metrics.items()}
        # The module would make this table at its first log, in a way that differs by process.
        module._metric_attributes = self._names
        for collection in (m for m in module.modules() if isinstance(m, MetricCollection)):
            # Members would begin to share their state when they are first seen to be equal.
            collection._enable_compute_groups = collection._groups_checked = False
            collection._init_compute_groups()
            for member in collection.values(copy_state=False):
                _start_afresh(member)
        self.logged: list[Any] | None = None
        """Set while a micro-batch is computed."""

    @contextmanager
    def undone(self, batch: Any, notes: dict[str, Any]) -> Iterator[None]:
        """Fills `notes` with what was done within it."""
        states = {name: dict(vars(metric)) for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            _start_afresh(metric)
        self.logged, self._batch = [], batch
        try:
            with self._appends.undone(notes.setdefault("items", [])):
                yield
            notes["logged"] = self.logged
            notes["metrics"] = {
                n: _share(n, m) for n, m in self._metrics.items() if m.update_called
            }
        finally:
            self.logged = self._batch = None
            for name, metric in self._metrics.items():
                vars(metric).update(states[name])

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        assert self.logged is not None, "a micro-batch is being computed"
        options |= dict(zip(_LOG_OPTIONS, args, strict=False))
        size = options.pop("batch_size", None)
        if size is None and options.get("on_epoch") and not isinstance(value, Metric):
            size = extract_batch_size(self._batch)
        kept = {key: options[key] for key in _LOG_OPTIONS if key in options}
        how = kept.get("reduce_fx", "mean")
        kept["reduce_fx"] = str(getattr(how, "__name__", how)).lower()
        if isinstance(value, Metric):
            value = options.get("metric_attribute") or self._names[id(value)]
        elif not isinstance(value, Tensor | int | float):
            value = float(value)
        self.logged.append((name, value, size or 1, kept))

    def play_back(self, notes: Sequence[Mapping[str, Any]]) -> None:
        """Each name is logged once, with its value over the whole step."""
        module, logged = self._module, dict[str, list[Any]]()
        for note in notes:
            self._appends.play_back(note["items"], module.device)
            for name, *entry in note["logged"]:
                logged.setdefault(name, []).append(entry)
        for name, metric in self._metrics.items():
            if shares := [note["metrics"][name] for note in notes if name in note["metrics"]]:
                _merge(metric, moved(shares, metric.device))
        for name, entries in logged.items():
            values, sizes, options = zip(*entries, strict=True)
            if isinstance(values[0], str):
                value = self._metrics[values[0]]
            else:
                value = _reduce(options[0]["reduce_fx"], list(map(float, values)), sizes)
            module.log(name, value, batch_size=sum(sizes), **options[0])


def _start_afresh(metric: Any) -> None:
    """Not `reset`, which would empty the lists that hold the epoch so far."""
    first: dict[str, Any] = {
        n: v.clone() if isinstance(v, Tensor) else [] for n, v in metric._defaults.items()
    }
    vars(metric).update(first, _update_count=0, _computed=None, _forward_cache=None)


def _share(name: str, metric: Any) -> tuple[dict[str, Any], int, Any]:
    state = metric.metric_state
    for key, how in metric._reductions.items():
        if not isinstance(state[key], list) and how not in _MERGES:
            raise UsageError(
                f"Flockstep cannot honour the metric {name} in training_step: its state {key} is "
                "no sum, extreme or list, so the workers' parts cannot be merged"
            )
    return state, metric._update_count, metric._forward_cache


def _merge(metric: Any, shares: list[Any]) -> None:
    own = vars(metric)
    for state, updates, _ in shares:
        for key, part in state.items():
            merge = operator.add if isinstance(part, list) else _MERGES[metric._reductions[key]]
            own[key] = merge(own[key], part)
        own["_update_count"] += updates
    values = [value for *_, value in shares if isinstance(value, Tensor)]
    own["_forward_cache"] = torch.stack(values).float().mean(0) if values else None
    own["_computed"] = None


def _reduce(how: str, values: list[float], sizes: Sequence[int]) -> float:
    if how in ("sum", "max", "min"):
        return {"sum": sum(values), "max": max(values), "min": min(values)}[how]
    return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)

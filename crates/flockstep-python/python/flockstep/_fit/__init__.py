"""Starts a run from Python, and brings its result back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from flockstep._config import Config, Run
from flockstep._errors import UsageError
from flockstep._fit import command, result
from flockstep._fit.history import History
from flockstep._optimizers import parameters_of
from flockstep._worker.observer import forgiving
from flockstep._workload import Workload

__all__ = ["Fitted", "History", "fit"]


class Fitted(NamedTuple):
    model: nn.Module
    history: History


def fit(workload: Workload | Callable[[Config], Workload], **settings: Any) -> Fitted:
    """Trains a workload, or what a function builds, and returns when the run is finished.

    The `settings` are the flags of `flockstep run`, such as `workers=2` or `eval_every="epoch"`,
    with `set=` a dict. A `run_dir` that holds a run resumes it, and by default there is a new one.
    """
    run_dir = command.named_run_dir(settings) or command.new_run_dir(Path("runs"), "fit")
    settings["run_dir"] = run_dir
    if isinstance(workload, Workload):
        return _fit_in_place(workload, settings)
    if not callable(workload):
        found = type(workload).__name__
        raise UsageError(f"fit takes a Workload, or a function that returns one, not a {found}")
    history = command.train(workload, settings)
    model = _build_here(workload, settings, history).model
    result.load_weights(model, run_dir)
    return Fitted(model, history)


def _fit_in_place(workload: Workload, settings: Mapping[str, Any]) -> Fitted:
    shipped = replace(workload, on_event=None)

    def export(model: Any, folder: Path) -> None:
        result.save(folder, _parts(shipped))
        if shipped.export is not None:
            shipped.export(model, folder)

    on_event = workload.on_event and forgiving(workload.on_event)
    history = command.train(lambda _: replace(shipped, export=export), settings, on_event)
    result.load(history.run_dir, _parts(workload))
    result.load_weights(workload.model, history.run_dir)
    return Fitted(workload.model, history)


def _parts(workload: Workload) -> dict[str, Any]:
    """All that training changes, beside the model."""
    own = set(workload.model.parameters())
    held = parameters_of(workload.optimizer)
    given = workload.lr_scheduler
    schedulers = given if isinstance(given, list | tuple) else [given]
    return {
        "optimizer": workload.optimizer,
        "outside": nn.ParameterList(p for p in held if p not in own),
        **{f"schedule.{n}": s for n, s in enumerate(schedulers) if hasattr(s, "state_dict")},
        **{f"state.{name}": part for name, part in workload.state.items()},
    }


def _build_here(
    function: Callable[[Config], Workload], settings: Mapping[str, Any], history: History
) -> Workload:
    """Only its model is of use, to hold the weights."""
    revision = history.revision()
    run = Run(
        device=torch.device("cpu"),
        seed=int(revision["seed"]),
        micro_batch_size=int(revision["micro-batch-size"]),
        init=Path(settings["init"]) if settings.get("init") else None,
        _total_steps=lambda _: history.total_steps,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        return function(Config(settings.get("set", {}), run))

"""Where a trainer's run lives, and how many devices its step is sized for."""

import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from flockstep._config import Config
from flockstep._errors import UsageError
from flockstep._fit import command, history
from flockstep._fit.history import History
from flockstep._journal import Event
from flockstep._workload import Workload

# An update includes the trainer's evaluation and its saves.
_COMPUTE_TIMEOUT = "1h"
# The trainer's own arguments say these, or its loop depends on them.
_FIXED = ["steps", "epochs", "micro_batches", "micro_batch_size", "precision", "compile", "mode"]
_FIXED += ["eval_every", "keep_best", "patience", "on_non_finite", "init"]


def given(settings: Mapping[str, Any], name: str) -> Any:
    """A setting, from the `flockstep=` argument or else its variable."""
    value = settings.get(name)
    return os.environ.get(f"FLOCKSTEP_{name.upper()}") or None if value is None else value


class Plan:
    def __init__(
        self, folder: Path, own: Mapping[str, Any], defaults: Mapping[str, Any], *, resume: bool
    ) -> None:
        """The user's `own` settings come before the `defaults` from the trainer's arguments."""
        if taken := [name for name in _FIXED if given(own, name) is not None]:
            raise UsageError(f"Flockstep's {taken[0]} cannot be set here: the trainer decides it")
        if given(own, "shard") not in (None, "none"):
            raise UsageError("shard cannot be set here: the trainer saves all of its optimizer")
        defaults = {"compute_timeout": _COMPUTE_TIMEOUT, **defaults}
        self._settings = {k: v for k, v in defaults.items() if given(own, k) is None} | dict(own)
        runs = folder / "flockstep"
        earlier = {
            n: run for n, run in command.numbered(runs, "run").items() if history.revision(run)
        }
        named = command.named_run_dir(own) or (
            earlier[max(earlier)] if resume and earlier else None
        )
        stored = history.revision(named) if named else {}
        self._named, self._runs = named, runs
        self.is_resumed = bool(stored)
        self.is_first_rank = command.job()[0] == 0
        wanted = given(own, "replicas")
        usual = stored.get("set.replicas") or self._workers()
        self.replicas = _count("replicas", usual if wanted is None else wanted)
        self._settings.pop("replicas", None)

    def open(self) -> Path:
        """The run directory. A new one is made only now, when nothing has been refused."""
        self._named = self._named or command.new_run_dir(self._runs, "run")
        self._named.mkdir(parents=True, exist_ok=True)
        return self._named

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Within it, no other process of the job is."""
        if command.job()[1] == 1:
            yield
            return
        with (self.open() / ".trainer-turn").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def steps_in_epoch(
        self, samples: int, batch: int, accumulation: int, *, drop_last: bool
    ) -> int:
        size = batch * accumulation * self.replicas
        if not (steps := samples // size if drop_last else -(-samples // size)):
            raise UsageError(f"a step takes {size} samples, and the training data has {samples}")
        return steps

    def train(
        self,
        function: Callable[[Config], Workload],
        on_event: Callable[[Event], object],
        *,
        steps: int,
        batch: int,
        accumulation: int,
        loader_workers: int,
        arguments: Mapping[str, object],
    ) -> History:
        """A resume with other `arguments` is refused."""
        if self.is_first_rank:
            size = batch * accumulation * self.replicas
            print(
                f"a step has {size} samples: a batch of {batch} x accumulation {accumulation} x "
                f"{self.replicas} replicas, however many workers there are"
            )
        values = {k: v if type(v) in (bool, int, float) else str(v) for k, v in arguments.items()}
        settings = self._settings | {
            "run_dir": self.open(),
            "steps": steps,
            "micro_batch_size": batch,
            "micro_batches": accumulation * self.replicas,
            "accumulate": given(self._settings, "accumulate") or accumulation,
            "loader_workers": given(self._settings, "loader_workers") or loader_workers,
            "set": {**self._settings.get("set", {}), **values, "replicas": self.replicas},
        }
        return command.train(function, settings, on_event)

    def _workers(self) -> Any:
        if (size := command.job()[1]) > 1:
            return size
        workers, device = (given(self._settings, name) for name in ("workers", "device"))
        if str(workers) not in ("None", "auto", "1"):
            return _count("workers", workers)
        if device in (None, "auto"):
            return 1 if str(workers) == "1" and device is None else torch.cuda.device_count() or 1
        return len(device.split(",") if isinstance(device, str) else device)


def _count(name: str, value: Any) -> int:
    if not str(value).isdecimal() or int(value) < 1:
        raise UsageError(f"{name} is {value!r}, but must be a whole number from 1")
    return int(value)


def leave_job() -> None:
    """Makes a worker a process on its own to the trainer, which would else join the job's group."""
    for name in [*command.JOBS, *command.JOBS.values(), "LOCAL_RANK", "MV2_COMM_WORLD_SIZE"]:
        os.environ.pop(name, None)

"""Runs the `flockstep` command for the caller, and follows it.

Invariant: the command never outlives the call. However the caller is stopped, the command is asked
to save first.
"""

import ctypes
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from flockstep._config import Config
from flockstep._errors import RunError, UsageError
from flockstep._fit import shipping
from flockstep._fit.history import History
from flockstep._journal import Event, Journal
from flockstep._worker.observer import POLL_SECONDS
from flockstep._workload import Workload

# The variables with a process's rank and its job's size, under torchrun, mpirun, mpiexec and srun.
JOBS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
REPLICAS = "FLOCKSTEP_REPLICAS"
_USAGE, _STOPPED, _PR_SET_PDEATHSIG = 2, 75, 1
_ERROR = "error: "


def job() -> tuple[int, int]:
    """This process's rank, and the number of processes that run the same script."""
    for rank, size in JOBS.items():
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def named_run_dir(settings: Mapping[str, Any]) -> Path | None:
    if named := settings.get("run_dir") or os.environ.get("FLOCKSTEP_RUN_DIR"):
        return Path(named).absolute()
    if job()[1] > 1:
        raise UsageError(
            "the processes of a job need one run directory that all can reach: set "
            "FLOCKSTEP_RUN_DIR. On one host, plain `python` starts the workers by itself"
        )
    return None


def numbered(parent: Path, stem: str) -> dict[int, Path]:
    found = ((path.name.rpartition("-")[2], path) for path in parent.glob(f"{stem}-*"))
    return {int(number): path.absolute() for number, path in found if number.isdecimal()}


def new_run_dir(parent: Path, stem: str) -> Path:
    for number in itertools.count(max(numbered(parent, stem), default=0) + 1):
        with suppress(FileExistsError):
            (parent / f"{stem}-{number}").mkdir(parents=True)
            break
    return (parent / f"{stem}-{number}").absolute()


def train(
    function: Callable[[Config], Workload],
    settings: Mapping[str, Any],
    on_event: Callable[[Event], object] | None = None,
) -> History:
    """Trains in `settings["run_dir"]`, and tells `on_event` of each new event meanwhile."""
    run_dir: Path = settings["run_dir"]
    events, is_job = run_dir / "events.jsonl", job()[1] > 1
    journal = Journal(events, events.stat().st_size if events.exists() else 0)
    with shipping.shipped(function, run_dir) as target:
        line = [_program(), "launch" if is_job else "run", *_flags(settings)]
        line += ["--python", target, "--python-exe", sys.executable]
        with _Process(line) as process:
            has_ended = False
            while not has_ended:
                has_ended = process.has_ended()
                for event in journal.news() if on_event else ():
                    on_event(event)  # type: ignore[misc]
    process.check(run_dir)
    # Those of launches that were killed.
    for folder in () if is_job else run_dir.glob(f"{shipping.PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)
    return History.read(run_dir)


class _Process:
    def __init__(self, line: list[str]) -> None:
        prctl, self._error, self._signal = ctypes.CDLL(None).prctl, list[str](), 0
        sys.stdout.flush()
        self._process = subprocess.Popen(
            line,
            env={name: value for name, value in os.environ.items() if name != REPLICAS},
            # A notebook shows only what goes through `sys.stdout`.
            stdout=None if sys.stdout is sys.__stdout__ else subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            # A second Ctrl-C skips the last save, so it must get each only once.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        streams = [(self._process.stdout, self._show), (self._process.stderr, self._warn)]
        self._readers = [threading.Thread(target=read, args=[s]) for s, read in streams if s]

    def __enter__(self) -> "_Process":
        for reader in self._readers:
            reader.daemon = True
            reader.start()
        self._handlers = {}
        if threading.current_thread() is threading.main_thread():
            stops = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
            self._handlers = {stop: signal.signal(stop, self._pass_on) for stop in stops}
        return self

    def __exit__(self, *_: object) -> None:
        # It still runs if `on_event` has raised. It ends within its `--drain-timeout`.
        self._process.terminate()
        self._process.wait()
        for stop, handler in self._handlers.items():
            signal.signal(stop, signal.SIG_DFL if handler is None else handler)
        for reader in self._readers:
            # A process that the user's code has started may keep the pipe open.
            reader.join(10 * POLL_SECONDS)

    def has_ended(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(POLL_SECONDS)
        return self._process.returncode is not None

    def check(self, run_dir: Path) -> None:
        status, error = self._process.returncode, "".join(self._error).removeprefix(_ERROR).strip()
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal:
            raise SystemExit(status)
        if status == _USAGE:
            raise UsageError(error or "the run was refused")
        if status == _STOPPED:
            raise RunError(f"the run in {run_dir} was stopped, and is ready to resume")
        if status:
            raise RunError(error or f"the run in {run_dir} ended with status {status}")

    def _pass_on(self, number: int, _: object) -> None:
        self._signal = number
        self._process.send_signal(number)

    def _show(self, stream: IO[str]) -> None:
        for line in stream:
            sys.stdout.write(line)

    def _warn(self, stream: IO[str]) -> None:
        """The command's last error becomes the exception."""
        for line in stream:
            if self._error or line.startswith(_ERROR):
                self._error.append(line)
            else:
                sys.stderr.write(line)


def _program() -> str:
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if not (program := shutil.which("flockstep", path=os.pathsep.join(folders))):
        raise UsageError("the flockstep command is neither in this environment nor on the PATH")
    return program


def _flags(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if name == "set":
            yield from (f"--set={key}={_toml(key, item)}" for key, item in value.items())
        elif value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            words = (str(item).lower() if isinstance(item, bool) else str(item) for item in items)
            yield f"--{name.replace('_', '-')}={','.join(words)}"


def _toml(key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_toml(key, name)} = {_toml(key, item)}" for name, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_toml(key, item) for item in value)}]"
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, int | str | Path):
        return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
    raise UsageError(f"set: {key} must be a number, text, a list or a dict, not {value!r:.80}")

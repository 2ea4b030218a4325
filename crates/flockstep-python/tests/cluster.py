"""Runs the `flockstep` command, and watches it through its run directory."""

import contextlib
import ctypes
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BINARY = os.environ.get("TEST_FLOCKSTEP", str(ROOT / "target/debug/flockstep"))
PYTHON = os.environ.get("TEST_PYTHON", sys.executable)
PATIENCE_SECONDS = 120
# With these, a launch ends with the tests even if they are killed.
LIBC, PR_SET_PDEATHSIG = ctypes.CDLL(None), 1

Event = dict[str, Any]
T = TypeVar("T")


def until(what: str, found: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := found()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Cluster:
    """One launch in `folder`, whose run directory is `run`. Leaving it ends all it started."""

    def __init__(
        self,
        folder: Path,
        target: str,
        flags: str = "",
        *,
        command: str = "run",
        wrapper: Sequence[str] = (),
        placement: str = "--device cpu --workers 1",
    ) -> None:
        target = target if ":" in target else f"{HERE / 'workloads.py'}:{target}"
        arguments = ["--python", target, "--python-exe", PYTHON, "--run-dir", "run"]
        line = [*wrapper, BINARY, command, *arguments, *shlex.split(f"{placement} {flags}")]
        self._start(folder, line, {})

    def _start(
        self, folder: Path, line: list[str], variables: dict[str, str], keys: str = ""
    ) -> None:
        self.folder, self.dir = folder, folder / "run"
        self._seen = len(self._journal())
        # Every process of this launch inherits it, whatever its parent or group becomes.
        self._mark = uuid.uuid4().hex
        self._output = folder / f"{self._mark}.log"
        # With no cached bytecode, importing torch takes several times as long.
        variables |= {"TEST_LAUNCH": self._mark, "PYTHONDONTWRITEBYTECODE": ""}
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                line,
                cwd=folder,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        with self.process.stdin as typed:
            typed.write(keys.encode())

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.signal_all(signal.SIGKILL)
        self.process.wait()

    @property
    def output(self) -> str:
        return self._output.read_text()

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.dir / "summary.json").read_text())

    def events(self, kind: str | None = None, **fields: object) -> list[Event]:
        """This launch's events of one kind that have these fields."""
        events = self._journal()[self._seen :]
        return [e for e in events if kind in (None, e["event"]) and fields.items() <= e.items()]

    def wait_for(self, kind: str, **fields: object) -> Event:
        def found() -> list[Event]:
            ended = self.process.poll() is not None
            events = self.events(kind, **fields)
            assert events or not ended, f"it ended with no {kind} {fields}:\n{self.output}"
            return events

        return until(f"{kind} {fields}", found)[0]

    def finish(self, status: int = 0) -> "Cluster":
        """Waits for the end, and requires that it leaves no process behind."""
        assert self.process.wait(PATIENCE_SECONDS) == status, self.output
        until("every process to end", lambda: not self.processes())
        return self

    def kill_a_worker(self, after: int) -> "Cluster":
        """Kills the first worker once a step is committed, and waits until the run has noticed."""
        self.wait_for("step_committed", step=after)
        victim = self.events("worker_joined")[0]
        os.kill(victim["pid"], signal.SIGKILL)
        self.wait_for("worker_left", worker=victim["worker"])
        return self

    def tool(self, command: str, arguments: str = "", *, status: int = 0) -> str:
        """Runs another of the commands on this run, and returns what it printed."""
        line = [BINARY, *command.split(), "run", *arguments.split()]
        done = subprocess.run(
            line, cwd=self.folder, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def processes(self) -> dict[int, int]:
        """The live processes of this launch, each with its parent."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (folder / "environ").read_bytes():
                    fields = (folder / "stat").read_text().rpartition(")")[2].split()
                    found[int(folder.name)] = int(fields[1])
        return found

    def children(self, pid: int) -> list[int]:
        return [child for child, parent in self.processes().items() if parent == pid]

    def signal_all(self, number: int) -> None:
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _journal(self) -> list[Event]:
        journal = self.dir / "events.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [json.loads(line) for line in lines]


class Script(Cluster):
    """A Python script that starts its own run. `settings` become `FLOCKSTEP_*` variables."""

    def __init__(self, folder: Path, arguments: str, *, keys: str = "", **settings: object) -> None:
        folder.mkdir(exist_ok=True)
        settings = {"run_dir": "run", "device": "cpu"} | settings
        variables = {f"FLOCKSTEP_{k.upper()}": str(v) for k, v in settings.items() if v is not None}
        variables["PATH"] = os.pathsep.join([str(Path(BINARY).parent), os.environ["PATH"]])
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        variables |= {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        variables["HF_DATASETS_CACHE"] = str(folder / "datasets")
        self._start(folder, [PYTHON, *shlex.split(arguments)], variables, keys)

    def finish(self, status: int = 0) -> "Script":
        # Each process imports large libraries, and the first may download a model.
        self.process.wait(5 * PATIENCE_SECONDS)
        super().finish(status)
        return self


def kill_this_worker_once() -> None:
    """For the user's code: the first process to call it in a run's folder loses its worker."""
    with contextlib.suppress(FileExistsError):
        Path("killed").touch(exist_ok=False)
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()


def assert_one_worker_was_replaced(run_dir: Path) -> None:
    lines = (run_dir / "events.jsonl").read_text().splitlines()
    kinds = [json.loads(line)["event"] for line in lines]
    assert (kinds.count("worker_left"), kinds.count("replica_diverged")) == (1, 0)
    assert "transfer_started" in kinds


def ranks(hosts: Sequence[int]) -> list[tuple[list[str], str]]:
    """For a job on the hosts 127.0.0.N: what starts each rank, and the flags that place it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = ["env", f"WORLD_SIZE={len(hosts)}", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=1"]
    return [
        ([*job, f"RANK={rank}", "LOCAL_RANK=0"], f"--port {port} --advertise 127.0.0.{host}")
        for rank, host in enumerate(hosts)
    ]


def train(folder: Path, target: str, flags: str = "", *, status: int = 0) -> Cluster:
    with Cluster(folder, target, flags) as cluster:
        return cluster.finish(status)

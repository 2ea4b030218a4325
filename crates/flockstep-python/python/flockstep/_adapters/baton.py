"""Lets exactly one replica do each thing that the trainer would leave to its first process.

Every replica comes to the same things in the same order, so each has a number: its step, and its
count within that step. A replica takes a lock in the run directory, and does the thing unless the
record there says that it is done. If it dies meanwhile, the next to get the lock does it. A step
that is made again, after a fall back to a checkpoint, finds its things done.

The objects that do such things keep their state in the record, and not in the run's checkpoints,
so their paths and times are in no digest. Messages for the caller go to a file beside it.
"""

import fcntl
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

import flockstep
from flockstep._adapters import guards
from flockstep._errors import UsageError
from flockstep._worker import codec
from flockstep._workload import Stateful

# A holder that takes longer is taken to be frozen.
_PATIENCE_SECONDS = 600
# Most hold it for a line of a log, and some for a checkpoint.
_PAUSE_SECONDS = 0.0001, 0.01


class Baton:
    optimizer: Optimizer
    """A replica sets it, before anything that `wrap` has made is called."""

    def __init__(self, run_dir: Path, carried: Mapping[str, Stateful], model: nn.Module) -> None:
        self._record, self._lock, self._messages = (
            run_dir / f".trainer-{name}" for name in ("record", "lock", "messages")
        )
        self._carried, self._model, self._known = carried, model, ""
        self._number, self._outgoing = [0, 0], list[str]()
        self._update: flockstep.Update | None = None
        self.is_held = False
        self._read = self._load()["sent"]

    def once(self, what: str, action: Callable[[], object]) -> None:
        if self.is_held:
            action()
            return
        place = flockstep.context()
        if place.update is None:
            raise UsageError(
                f"{what} is used in the loss, which any worker may compute, and may compute twice"
            )
        count = self._number[1] + 1 if place.update is self._update else 0
        self._update, self._number = place.update, [place.step, count]
        with self._locked():
            if (record := self._load())["done"] < self._number:
                self._take_up(record)
                self.is_held, self._outgoing = True, []
                try:
                    action()
                finally:
                    self.is_held = False
                self._store(record["sent"])

    def wrap(self, what: str, function: Callable[..., object]) -> Callable[..., None]:
        """What `function` binds to the model's attributes is undone, as only one replica has it."""

        def call(args: Any, kwargs: Any) -> None:
            owners: list[Any] = list(self._model.modules())
            owners += [vars(module)["config"] for module in owners if "config" in vars(module)]
            tables = [(own, dict(own)) for x in owners if (own := getattr(x, "__dict__", None))]
            try:
                with guards.same_training(what, self._model, self.optimizer):
                    function(*args, **kwargs)
            finally:
                for table, before in tables:
                    for name in table.keys() - before.keys():
                        del table[name]
                    table.update(before)

        return lambda *args, **kwargs: self.once(what, lambda: call(args, kwargs))

    def send(self, what: str, *message: Any) -> None:
        """The caller gets it once."""
        self.once(what, lambda: self._outgoing.append(codec.dumps(message, what)))

    def hand_over(self) -> None:
        """For the first caller of a new run, whose objects the other callers' then follow."""
        if not self._load()["states"]:
            self._store(0)

    def receive(self) -> list[Any]:
        """For the caller: the new messages. Its carried objects are brought up to date too."""
        record = self._load()
        self._take_up(record)
        if (length := record["sent"] - self._read) <= 0:
            return []
        with self._messages.open("rb") as file:
            file.seek(self._read)
            lines, self._read = file.read(length).decode().splitlines(), record["sent"]
        return list(map(codec.loads, lines))

    def _take_up(self, record: Mapping[str, Any]) -> None:
        if record["states"] not in ("", self._known):
            self._known = record["states"]
            for name, state in codec.loads(self._known).items():
                if name in self._carried:
                    self._carried[name].load_state_dict(state)

    def _load(self) -> dict[str, Any]:
        # It is not synced, so a host that loses power may leave it empty.
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self._record.read_bytes()))
        return {"done": [0, 0], "sent": 0, "states": ""}

    def _store(self, sent: int) -> None:
        if self._outgoing:
            with self._messages.open("ab") as file:
                # A holder that died may have left more.
                file.truncate(sent)
                sent += file.write("".join(self._outgoing).encode())
        states = {name: part.state_dict() for name, part in self._carried.items()}
        self._known = codec.dumps(states, "callbacks")
        draft = self._record.with_suffix(".new")
        draft.write_text(json.dumps({"done": self._number, "sent": sent, "states": self._known}))
        draft.replace(self._record)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _PAUSE_SECONDS[0]
        while True:
            with self._lock.open("a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    pass
                else:
                    try:
                        yield
                    finally:
                        # A loader that was forked meanwhile has the file open too.
                        fcntl.flock(lock, fcntl.LOCK_UN)
                    return
            if time.monotonic() > deadline:
                self._lock.unlink(missing_ok=True)
                deadline += _PATIENCE_SECONDS
            time.sleep(pause)
            pause = min(1.1 * pause, _PAUSE_SECONDS[1])

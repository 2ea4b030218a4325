"""This process as a member of one group after another, whatever its main thread is doing.

One thread listens to the runtime, and each group has another, which ends with it. So a group that
is slow to end never holds up the next. `groups.rs` describes the messages.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from flockstep._worker import memory, process
from flockstep._worker.channel import Channel, Message
from flockstep._worker.device import Device
from flockstep._worker.groups import libraries
from flockstep._worker.groups.notes import Notes
from flockstep._worker.groups.reduction import Reduction
from flockstep._worker.groups.sums import Sums
from flockstep._worker.packing import Packing

News = Message | str | None
Job = Callable[[libraries.Library], News]
_MOST_REASON = 600
# A group's thread that has not left by then is stuck within its library.
_STUCK_SECONDS = 5


class _Group:
    def __init__(self, seat: libraries.Seat, device: Device, tell: Callable[[News], None]) -> None:
        self._seat, self._device, self._tell = seat, device, tell
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._left = self._ended = False
        self._ending = threading.Lock()
        self._deadline: float | None = time.monotonic() + seat.seconds
        self.notes: Notes | None = Notes(self._publish, self._check)
        self._library = libraries.KINDS[seat.library](seat, device, self._check)
        self._thread = threading.Thread(target=self._live, name="flockstep-group", daemon=True)
        self._thread.start()

    def do(self, job: Job) -> None:
        with self._ending:
            if self._ended:
                self._tell(None)
            else:
                self._jobs.put(job)

    def leave(self) -> None:
        if not self._left:
            self._left = True
            self._jobs.put(None)
            threading.Thread(target=self._see_out, name="flockstep-abort", daemon=True).start()

    def await_end(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _see_out(self) -> None:
        if not self.await_end(_STUCK_SECONDS) and self._deadline is None:
            self._library.abort()

    def _live(self) -> None:
        library = self._library
        with self._device.aside():
            try:
                self._serve(library)
            except Exception as error:
                if not self._left:
                    self._tell({"failed": " ".join(str(error).split())[:_MOST_REASON]})
            library.close()
        process.return_freed_memory()
        with self._ending:
            self._ended, self.notes, self._jobs = True, None, queue.SimpleQueue()
            self._tell(None)

    def _serve(self, library: libraries.Library) -> None:
        assert self.notes is not None
        library.connect(self.notes)
        self._deadline = None
        self._tell("formed")
        while job := self._jobs.get():
            self._check()
            self._tell(job(library))

    def _check(self) -> None:
        if self._left:
            raise RuntimeError("the group has been left")
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise TimeoutError(f"some peer has not come within {self._seat.seconds:g} s")

    def _publish(self, key: str, value: bytes) -> None:
        self._tell({"published": {"key": key, "value": list(value)}})


class Groups:
    def __init__(self, channel: Channel, device: Device, packing: Packing, sums: Sums) -> None:
        self._channel, self._device, self._packing, self._sums = channel, device, packing, sums
        self._sending = threading.Lock()
        self._group: _Group | None = None
        threading.Thread(target=self._listen, name="flockstep-groups", daemon=True).start()

    def join(self, group: Message, **seat: Any) -> None:
        def tell(news: News) -> None:
            with self._sending, suppress(OSError):
                self._channel.send({"group": group, "news": news})

        self.leave()
        self._sums.in_group = True
        self._group = _Group(libraries.Seat(**seat), self._device, tell)

    def note(self, key: str, value: list[int]) -> None:
        if self._group is not None and (notes := self._group.notes) is not None:
            notes.take(key, bytes(value))

    def try_out(self, stages: list[Message], subtrees: int, elements: int, file: int) -> None:
        rows = memory.view(memory.map_file(file), 0, torch.float32, [subtrees + 1, elements])

        def job(library: libraries.Library) -> News:
            seconds = Reduction(library, stages).try_out(rows)
            library.be_patient()
            return {"passed": {"seconds": seconds}}

        self._do(job)

    def reduce(self, stages: list[Message], forget: list[str], **order: Any) -> None:
        def job(library: libraries.Library) -> News:
            Reduction(library, stages).run(self._packing, self._sums, order)
            return "reduced"

        self._sums.forget(forget)
        self._do(job)

    def leave(self) -> None:
        self._sums.in_group = False
        self._sums.drop_spares()
        if self._group is not None:
            self._group.leave()

    def make_room(self) -> None:
        """Frees all the memory that groups have, for a micro-batch that has not had enough."""
        self.leave()
        if self._group is not None and self._group.await_end(2 * _STUCK_SECONDS):
            self._sums.clear()

    def _do(self, job: Job) -> None:
        if self._group is not None:
            self._group.do(job)

    def _listen(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                order, file = self._channel.receive()
                getattr(self, order.pop("op"))(**order, **({} if file is None else {"file": file}))

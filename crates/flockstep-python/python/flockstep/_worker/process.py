"""How this process and its loaders live and die.

Invariants:
- Neither outlives its parent, however the parent ends.
- SIGTERM and SIGINT end neither. They are the worker's to act on, and it needs Python to save.
- A process that the user's code forks has the usual signals, and not the runtime's socket.
"""

import ctypes
import faulthandler
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from flockstep._worker.channel import Channel

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

_libc = ctypes.CDLL(None)
_may_interrupt = False


class Interrupted(BaseException):
    """The runtime needs this process for something that matters more than its micro-batch."""


class _Log(io.FileIO):
    """What cannot be written, as to a full disk, is dropped."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def prepare(channel: Channel) -> None:
    """Goes on from the boot script, which has seen to the first two invariants."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGURG, _interrupt)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Log(n, "w", closefd=False), errors="backslashreplace", write_through=True)
        for n in (1, 2)
    )
    os.register_at_fork(after_in_child=lambda: _after_fork(channel))
    _keep_freed_memory()


@contextmanager
def interruptible(*, may: bool = True) -> Iterator[None]:
    """Within it, the runtime `may` have `Interrupted` raised, even if the code catches it."""
    global _may_interrupt
    before, _may_interrupt = _may_interrupt, may
    try:
        yield
    finally:
        came, _may_interrupt = _may_interrupt != may, before
        if came:
            raise Interrupted


def _interrupt(_: int, frame: FrameType | None) -> None:
    global _may_interrupt
    # A context that is left half set would outlast the micro-batch. The signal comes again.
    while frame and frame.f_code.co_name not in ("__enter__", "__exit__", "enter_context"):
        frame = frame.f_back
    if _may_interrupt and frame is None:
        _may_interrupt = False
        raise Interrupted


def fork() -> int:
    """Forks a loader, and returns 0 in it."""
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    pid = os.fork()
    if pid == 0:
        for stop in _STOPS:
            signal.signal(stop, lambda *_: None)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def return_freed_memory() -> None:
    """After work that is done once, such as reading a model, whose memory no step will reuse."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _after_fork(channel: Channel) -> None:
    channel.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _keep_freed_memory() -> None:
    """Each micro-batch needs the memory that the last one freed, and fresh pages are slow."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not tuned and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)

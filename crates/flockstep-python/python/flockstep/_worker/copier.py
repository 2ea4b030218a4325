"""Copies the state for a checkpoint, on a thread behind the micro-batches that follow.

Invariants:
- Whatever may change the state calls `wait` first, so the copy is of one step.
- There is one copy at a time, and its outcome goes to a channel of its own.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from flockstep._worker import codec, failure
from flockstep._worker.channel import Channel, Message
from flockstep._worker.checksum import Checksum

Placed = tuple[Tensor, int]


class Copier:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def start(
        self,
        tensors: Sequence[Placed],
        steady: Callable[[Tensor], bool],
        report: Channel,
        compared: Sequence[Tensor] = (),
    ) -> None:
        """Writes each tensor at its offset in the file that `report` brings.

        Its outcome is a checksum of the `compared` tensors. Those that are not `steady`, as a
        forward pass may change them, are read at once.
        """
        self.wait()
        if (file := report.receive()[1]) is None:
            raise OSError("the memory for a checkpoint did not arrive: too many open files?")
        checksum, later = Checksum(), []
        reads = [(tensor, partial(checksum.add, n, tensor)) for n, tensor in enumerate(compared)]
        reads += [(tensor, partial(_write, file, tensor, offset)) for tensor, offset in tensors]
        for tensor, read in reads:
            if steady(tensor):
                later.append(read)
            else:
                read()
        arguments = (file, later, checksum, report)
        self._thread = threading.Thread(target=_finish, args=arguments, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None


def _finish(
    file: int, reads: Sequence[Callable[[], None]], checksum: Checksum, report: Channel
) -> None:
    try:
        for read in reads:
            if report.ready():
                raise EOFError("the copy is no longer wanted")
            read()
        answer: Message = {"done": checksum.text()}
    except BaseException as error:
        answer = {"failed": failure.describe(error)}
    os.close(file)
    with suppress(OSError):
        report.send(answer)
    report.close()


def _write(file: int, tensor: Tensor, offset: int) -> None:
    """Through a mapping, each fresh page would cost a fault and be cleared before it is filled."""
    rest = codec.raw(tensor).cast("B") if tensor.numel() else memoryview(b"")
    while rest:
        written = os.pwrite(file, rest, offset)
        rest, offset = rest[written:], offset + written

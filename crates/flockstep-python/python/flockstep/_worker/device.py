"""What differs between a GPU, which runs behind the code that gives it work, and a CPU.

Everything else in a step is the same code on both.
"""

import resource
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from flockstep._worker import memory
from flockstep._worker.memory import Buffer

# Fewer bytes are copied sooner than a stream can be changed.
_WORTH_A_STREAM = 1 << 20


class Mark(Protocol):
    """A moment in a device's work, as a CUDA event is."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


class _Now:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "_Now") -> float:
        return 1000 * (end_event.seconds - self.seconds)


class Device:
    """The CPU: its work is done when the call returns, and its memory is the host's."""

    is_host = True
    alignment = memory.ALIGNMENT
    """Kernels treat all addresses alike that are multiples of this."""
    piece = 1 << 15
    """The most elements to widen to `f64` at once. These fit a core's cache."""

    def __init__(self, name: torch.device) -> None:
        self.name = name

    def mark(self) -> Mark:
        """The moment at which the work given so far is done."""
        return _Now()

    def as_main(self) -> AbstractContextManager[object]:
        """Within it, any thread's work and memory are the main thread's."""
        return nullcontext()

    def aside(self) -> AbstractContextManager[object]:
        """Within it, this thread's work goes beside that of all others."""
        return nullcontext()

    def follow(self, mark: Mark) -> None:
        """Makes this thread's later work, and not the thread, wait for `mark`."""

    def pin(self, buffer: Buffer) -> None:
        """Lets the device copy to and from `buffer` by itself."""

    def downloading(self, tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
        """Within it, copies of `tensors` to the host, and marks, go beside the other work."""
        return nullcontext()

    def upload(self, tensor: Tensor) -> Tensor:
        """Starts to copy a batch's tensor to the device. It is usable after `await_uploads`."""
        return tensor

    def await_uploads(self) -> None:
        """Makes the device, and not the caller, wait."""

    def peak_memory(self) -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Cuda(Device):
    is_host = False
    alignment = 256
    piece = 1 << 30

    def __init__(self, name: torch.device) -> None:
        super().__init__(name)
        torch.cuda.set_device(name)
        self._up, self._down = torch.cuda.Stream(name), torch.cuda.Stream(name)
        self._main, self._uploading = self._stream(), False
        # There is one device, and handing each backward pass to another thread takes time.
        torch.autograd.set_multithreading_enabled(False)
        self._pinned: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._peak, self._peak_read = 0, float("-inf")

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream())
        return event

    def as_main(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._main)

    def aside(self) -> AbstractContextManager[object]:
        torch.cuda.set_device(self.name)
        return torch.cuda.stream(torch.cuda.Stream(self.name, priority=-1))

    def follow(self, mark: Any) -> None:
        mark.wait()

    def pin(self, buffer: Buffer) -> None:
        if buffer in self._pinned:
            return
        self._pinned.add(buffer)
        runtime, pages = torch.cuda.cudart(), buffer.bytes
        if int(runtime.cudaHostRegister(pages.data_ptr(), pages.nbytes, 0)) == 0:
            weakref.finalize(buffer, lambda: runtime.cudaHostUnregister(pages.data_ptr()))
        else:
            # Copies work without it. CUDA reports the refusal once more, at the next kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=self.name)

    @contextmanager
    def downloading(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        self._down.wait_stream(self._stream())
        with torch.cuda.stream(self._down):
            yield
        for tensor in tensors:
            tensor.record_stream(self._down)

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(self.name)
        # Not `pin_memory()`, which keeps a slice's gaps and fails on an expanded tensor.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        if pinned.nbytes < _WORTH_A_STREAM:
            return pinned.to(self.name, non_blocking=True)
        with torch.cuda.stream(self._up):
            uploaded, self._uploading = pinned.to(self.name, non_blocking=True), True
        uploaded.record_stream(self._stream())
        return uploaded

    def await_uploads(self) -> None:
        if self._uploading:
            self._stream().wait_stream(self._up)
            self._uploading = False

    def peak_memory(self) -> int:
        # The allocator's statistics take as long to read as a small model's forward pass.
        if time.monotonic() - self._peak_read > 1:
            self._peak, self._peak_read = torch.cuda.max_memory_allocated(), time.monotonic()
        return self._peak

    def _stream(self) -> torch.cuda.Stream:
        # With no device named, torch would first ask again whether there is any.
        return torch.cuda.current_stream(self.name.index)


def activate(name: torch.device) -> Device:
    """Makes a device the current one, which on a GPU takes memory."""
    return Cuda(name) if name.type == "cuda" else Device(name)

"""`torch.compile`, with bits that do not depend on what a worker has computed before.

Left alone, torch compiles again whenever a guard fails, and picks its kernels by the shapes that it
has seen so far. So every worker compiles for the same first micro-batches, in the same order, and
then never again: a micro-batch that fits none of that code runs uncompiled. This holds for what the
user has compiled, too.
"""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.callback import on_compile_start

from flockstep._errors import UsageError
from flockstep._worker import nested
from flockstep._worker.backend import Backend

# The first that can keep its compiled code in one order, and choose kernels without timing them.
_LEAST_TORCH = "2.10"
_CAN_FREEZE = torch.__version__ >= _LEAST_TORCH


def check(*, wanted: bool) -> None:
    if wanted and not _CAN_FREEZE:
        raise UsageError(f"--compile needs torch {_LEAST_TORCH}, and this is {torch.__version__}")


class Compiler:
    def __init__(self, backend: Backend, *, wanted: bool) -> None:
        self._backend, self._wanted = backend, wanted
        self._announce: Callable[[], None] | None = None
        self._is_frozen, self._is_suspended = wanted, False
        self._is_late = False
        self.in_use = wanted
        """Whether anything in a micro-batch is compiled."""
        on_compile_start(self._started)
        if _CAN_FREEZE:
            # Otherwise, of two pieces of code that both fit, the one that ran last is taken.
            torch._C._dynamo.eval_frame._set_lru_cache(False)

    def wrap(self, loss: Callable[..., Any], batches: Callable[[], Sequence[Any]]) -> Any:
        """`loss`, compiled if that is wanted. `batches` gives those that it is compiled for."""
        if not self._wanted:
            return loss
        # A CUDA graph is recorded for each shape, and keeps its memory.
        graphs = self._backend.device.type == "cuda" and len(set(map(_shapes, batches()))) == 1
        return torch.compile(loss, mode="reduce-overhead" if graphs else None)

    @contextmanager
    def compiling(self, announce: Callable[[], None]) -> Iterator[None]:
        """Within it, torch may compile. `announce` is called when it does."""
        self._announce = announce
        try:
            yield
        finally:
            self._announce = None

    def fed(self, batch: Any) -> None:
        """Keeps torch's cache on disk from answering with code that was tuned for other shapes."""
        if self._announce is not None and _CAN_FREEZE:
            seen = f"{torch.compiler.config.cache_key_tag} {_shapes(batch)}"
            torch.compiler.config.cache_key_tag = hashlib.sha256(seen.encode()).hexdigest()

    @contextmanager
    def running(self, *, trains: bool = True) -> Iterator[None]:
        """The context of one call of the loss."""
        if self.lends_gradients():
            torch.compiler.cudagraph_mark_step_begin()
        if self._announce is not None or not _CAN_FREEZE or self._is_suspended:
            yield
        elif self._is_frozen:
            with torch.compiler.set_stance("eager_on_recompile"):
                yield
        else:
            self._is_late = False
            yield
            if trains and self._is_late:
                self._backend.not_reproducible("code was compiled after the first micro-batches")

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within it, all runs uncompiled."""
        self._is_suspended = True
        try:
            is_possible = _CAN_FREEZE and self._is_frozen
            with torch.compiler.set_stance("force_eager") if is_possible else nullcontext():
                yield
        finally:
            self._is_suspended = False

    def lends_gradients(self) -> bool:
        """Whether gradients may be a CUDA graph's outputs, which its next run overwrites."""
        on_gpu = self._backend.device.type == "cuda"
        return self.in_use and on_gpu and "torch._inductor.cudagraph_trees" in sys.modules

    def _started(self, *_: object) -> None:
        if self._announce is None:
            self._is_late |= not _is_tracing_an_operator()
            return
        self.in_use = True
        self._is_frozen |= not _is_tracing_an_operator()
        self._announce()
        if not _CAN_FREEZE:
            self._backend.not_reproducible(
                f"before torch {_LEAST_TORCH}, compiled code depends on what a worker has computed"
            )


def _is_tracing_an_operator() -> bool:
    """`torch.cond` and its kin must trace each new shape, even in uncompiled code."""
    frames = traceback.walk_stack(sys._getframe())
    return any("_higher_order_ops" in frame.f_code.co_filename for frame, _ in frames)


def _shapes(batch: Any) -> tuple[torch.Size, ...]:
    return tuple(leaf.shape for leaf in nested.leaves(batch) if isinstance(leaf, Tensor))

"""The frozen parameters that may be trained later, for which a step's sum must have room."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from torch import Tensor, nn

from flockstep._workload import Workload


def named(workload: Workload) -> list[Tensor]:
    parts = workload.unfreezes or ()
    return [
        p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])
    ]


def is_likely(workload: Workload) -> bool:
    """Whether `after_step`, or a function of its file that it calls, could unfreeze anything."""
    return workload.unfreezes is None and any(
        instruction.argval in ("requires_grad_", "add_param_group", "unfreeze")
        or (instruction.opname, instruction.argval) == ("STORE_ATTR", "requires_grad")
        for code in _codes(workload.after_step, set())
        for instruction in dis.get_instructions(code)
        if isinstance(instruction.argval, str)
    )


def _codes(function: Any, seen: set[CodeType]) -> Iterator[CodeType]:
    function = getattr(function, "func", function)
    if callable(function) and not inspect.isroutine(function):
        function = type(function).__call__
    if (code := getattr(function, "__code__", None)) is None or code in seen:
        return
    seen.add(code)
    yield from _nested(code)
    near = [function.__globals__.get(name) for own in _nested(code) for name in own.co_names]
    for cell in function.__closure__ or ():
        # It is empty if its variable has no value yet.
        with suppress(ValueError):
            near.append(cell.cell_contents)
    for other in near:
        if inspect.isfunction(other) and other.__module__ == function.__module__:
            yield from _codes(other, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

"""What can be told of `after_step` and the loss from their code, before they have run."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from flockstep._worker import nested
from flockstep._workload import Workload

_MOST_ITEMS = 1000


def may_unfreeze(workload: Workload) -> bool:
    return any(
        instruction.argval in ("requires_grad_", "add_param_group", "unfreeze")
        or (instruction.opname, instruction.argval) == ("STORE_ATTR", "requires_grad")
        for code in _of_after_step(workload)
        for instruction in dis.get_instructions(code)
        if isinstance(instruction.argval, str)
    )


def names_in_after_step(workload: Workload) -> set[str]:
    return {name for code in _of_after_step(workload) for name in code.co_names}


def shared_values(workload: Workload) -> dict[str, str]:
    """The plain variables that both the loss and `after_step` use, each with its value as text."""
    theirs = _variables(workload.after_step) | _variables(workload.after_evaluation)
    return {
        name: repr(value)
        for name, value in _variables(workload.loss).items()
        if name in theirs and is_plain(value)
    }


def is_plain(value: Any) -> bool:
    """Whether it is a number or text, or a small container of them."""
    if isinstance(value, list | tuple | dict):
        return len(value) <= _MOST_ITEMS and all(map(_is_scalar, nested.leaves(value)))
    return _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | str | None)


def _of_after_step(workload: Workload) -> Iterator[CodeType]:
    """Its code, and that of the functions of its file and the model's methods that it names."""
    kinds = {type(module) for module in workload.model.modules()}
    ahead: list[Any] = [workload.after_step, workload.after_evaluation]
    seen = set[CodeType]()
    while ahead:
        function = _function(ahead.pop())
        if function is None or function.__code__ in seen:
            continue
        seen.add(function.__code__)
        yield from (codes := list(_nested(function.__code__)))
        near = [f for f in _variables(function).values() if inspect.isfunction(f)]
        ahead += [f for f in near if f.__module__ == function.__module__]
        names = {name for code in codes for name in code.co_names}
        methods = (getattr(kind, name, None) for kind in kinds for name in names)
        ahead += [
            m for m in methods if inspect.isfunction(m) and not m.__module__.startswith("torch.")
        ]


def _function(given: Any) -> Any:
    given = getattr(given, "func", given)
    if callable(given) and not inspect.isroutine(given):
        given = type(given).__call__
    return given if hasattr(given, "__code__") else None


def _variables(given: Any) -> dict[str, Any]:
    """Those outside a function that it names."""
    if (function := _function(given)) is None:
        return {}
    names = (name for code in _nested(function.__code__) for name in code.co_names)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # It is empty if its variable has no value yet.
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

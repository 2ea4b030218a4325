"""What can be told of a user's callback from its code, and what it keeps."""

import dis
import inspect
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from flockstep._errors import UsageError
from flockstep._worker import codec, nested

_LIBRARIES = ("transformers", "lightning", "torch", "flockstep", "builtins", "abc", "typing")
_CLOCKS = {"time", "perf_counter", "monotonic", "now", "datetime"}
_FIRST = {"is_world_process_zero", "is_local_process_zero", "is_global_zero", "rank_zero_only"}
_FIRST |= {"global_rank", "local_rank", "process_index"}


def own_classes(thing: object) -> list[type]:
    """Those of its classes that are the user's."""
    return [c for c in type(thing).__mro__ if c.__module__.partition(".")[0] not in _LIBRARIES]


def overridden(thing: object, hooks: Collection[str]) -> list[str]:
    """The `hooks` that the user's classes define, or that are set on the object itself."""
    tables = [vars(thing), *map(vars, own_classes(thing))]
    return [hook for hook in hooks if any(callable(table.get(hook)) for table in tables)]


def methods(thing: object) -> set[str]:
    """The names of all that the user's classes define."""
    return {name for kind in own_classes(thing) for name in vars(kind)}


def names(thing: object, hooks: Collection[str]) -> set[str]:
    """The attributes, variables and keys that those `hooks` use."""
    return {name for step in _instructions(thing, hooks) for name in _named(step)}


def assigned(thing: object, hooks: Collection[str]) -> set[str]:
    """The attributes that they set."""
    return {step.argval for step in _instructions(thing, hooks) if step.opname == "STORE_ATTR"}


def reads_argument(thing: object, hook: str, position: int) -> bool:
    """Whether the user's `hook` uses its argument at `position`, in which `self` is 0."""
    for code in _code(thing, hook, inner=False):
        name = code.co_varnames[position] if position < code.co_argcount else None
        if any(name in _named(step) for step in dis.get_instructions(code) if _is_local(step)):
            return True
    return False


def acts_alone(callback: object, hooks: Collection[str]) -> bool:
    """Whether it asks which process it is in, or the time. Replicas would not agree on those."""
    return bool(names(callback, hooks) & (_FIRST | _CLOCKS))


def _instructions(thing: object, hooks: Collection[str]) -> Iterator[dis.Instruction]:
    """Those of the `hooks`, and of the user's methods that they name in turn."""
    ahead, seen = list(hooks), set(hooks)
    while ahead:
        for code in _code(thing, ahead.pop()):
            yield from dis.get_instructions(code)
            ahead += set(code.co_names) - seen
            seen.update(code.co_names)


def _named(step: dis.Instruction) -> list[str]:
    values = step.argval if isinstance(step.argval, tuple) else [step.argval]
    return [value for value in values if isinstance(value, str)]


def _is_local(step: dis.Instruction) -> bool:
    return any(kind in step.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"))


def _code(thing: object, method: str, *, inner: bool = True) -> Iterator[CodeType]:
    for table in [vars(thing), *map(vars, own_classes(thing))]:
        function = table.get(method)
        function = getattr(function, "__func__", getattr(function, "fget", function))
        while inspect.isfunction(function):
            ahead = [function.__code__]
            while ahead:
                yield (code := ahead.pop())
                ahead += [c for c in code.co_consts if isinstance(c, CodeType)] if inner else []
            function = getattr(function, "__wrapped__", None)


class Kept:
    """The state of an object: its attributes that can be stored, and the modules that it holds."""

    def __init__(
        self,
        owner: object,
        model: nn.Module | None,
        ignored: Collection[str] = (),
        only: Collection[str] | None = None,
    ) -> None:
        self._owner, self._ignored, self._only = owner, {*ignored, "log", "log_dict"}, only
        shared = set(model.modules()) if model else set()
        self._modules = {
            name: value
            for name, value in vars(owner).items()
            if isinstance(value, nn.Module) and value not in shared and self._has(name)
        }
        self._first, self._device = dict(vars(owner)), torch.device("cpu")

    def to(self, device: torch.device) -> None:
        self._device = device
        for module in self._modules.values():
            module.to(device)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: m.state_dict() for name, m in self._modules.items()}
        for name, value in sorted(vars(self._owner).items()):
            if not self._has(name):
                continue
            if isinstance(value, Enum):
                state[name] = value.name
            elif codec.can_store(value):
                state[name] = value
            elif value is not self._first.get(name):
                raise UsageError(
                    f"{type(self._owner).__name__}.{name} became a {type(value).__name__} during "
                    "training, which no other worker can be given: make it before the first step"
                )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            if name in self._modules:
                self._modules[name].load_state_dict(value)
            elif isinstance(old := vars(self._owner).get(name), Enum):
                vars(self._owner)[name] = type(old)[value]
            else:
                put(self._owner, name, nested.transform(value, self._placed))

    def _has(self, name: str) -> bool:
        return name not in self._ignored and (self._only is None or name in self._only)

    def _placed(self, leaf: Any) -> Any:
        return leaf.to(self._device) if isinstance(leaf, Tensor) and leaf.dim() else leaf


def put(owner: object, name: str, value: Any) -> None:
    """A list or a dict keeps its identity and its type, as the script may hold it too."""
    old = vars(owner).get(name)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict) and isinstance(value, dict):
        old.clear()
        old.update(value)
    else:
        vars(owner)[name] = value

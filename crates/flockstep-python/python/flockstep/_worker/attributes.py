"""What modules hold beside parameters and saved buffers: modes, numbers, caches.

Invariants:
- What a micro-batch binds to an attribute is unbound after it, so that the next does not depend on
  which others this worker has computed.
- What `after_step` changes is state, whether an attribute or a parameter's `requires_grad`.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from flockstep._worker import codec, sources
from flockstep._workload import Workload

_PLAIN = (bool, int, float, str, type(None))
_ABSENT = object()
_SMALL = 1024

Key = tuple[int, str]
"""The number of a table, and a name in it."""


class Attributes:
    def __init__(self, workload: Workload) -> None:
        roots = {"model": workload.model, "loss": workload.loss, "eval_model": workload.eval_model}
        seen = set[nn.Module]()
        modules = {
            path: module
            for name, root in roots.items()
            if isinstance(root, nn.Module)
            for path, module in root.named_modules(seen, name)
        }
        self._workload, self._paths, self._tables = workload, list[str](), list[dict[str, Any]]()
        self._saved: set[Key] = set()
        configs: set[int] = set()
        for path, module in modules.items():
            saved = module._buffers.keys() - module._non_persistent_buffers_set
            self._saved.update((len(self._tables) + 1, name) for name in saved)
            self._add(path, vars(module), module._buffers)
            for name, value in vars(module).items():
                if _is_config(name, value) and id(value) not in configs:
                    configs.add(id(value))
                    self._add(f"{path}.{name}", vars(value), {})
        self._views = [table.values() for table in self._tables]
        self._parameters = dict(workload.model.named_parameters())
        self._flags = {name: p.requires_grad for name, p in self._parameters.items()}
        self._flipped: set[str] = set()
        self._origins: dict[Key, Any] = {}
        """What `after_step` has changed, each with the value that it had before."""
        self.free: set[Key] = set()
        """Counters that nothing depends on. They are left to count."""
        self.watched: set[str] = set()
        """Variables that the loss shares with `after_step`."""
        self.commit()

    def _add(self, path: str, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
        self._paths += [path, path]
        self._tables += [attributes, buffers]

    def name(self, key: Key) -> str:
        return f"{self._paths[key[0]]}.{key[1]}"

    def get(self, key: Key) -> Any:
        return self._tables[key[0]].get(key[1], _ABSENT)

    def put(self, key: Key, value: Any) -> None:
        if value is _ABSENT:
            self._tables[key[0]].pop(key[1], None)
        else:
            self._tables[key[0]][key[1]] = value

    def commit(self) -> None:
        """Takes the present values as those to go back to."""
        self._committed = [dict(table) for table in self._tables]
        self._values = list(chain.from_iterable(self._views))
        self._tensors = [
            ((number, name), value)
            for number, table in enumerate(self._tables)
            for name, value in table.items()
            if isinstance(value, Tensor) and self._is_own((number, name))
            if not value.is_inference()
        ]
        self._containers = [
            (number, name)
            for number, table in enumerate(self._tables)
            for name, value in table.items()
            if type(value) in (list, dict) and not name.startswith("_") and sources.is_plain(value)
        ]

    def rewind(self) -> None:
        for key, old in self.rebound().items():
            self.put(key, old)

    def rebound(self) -> dict[Key, Any]:
        """What is another object than was committed, with the committed one."""
        now = list(chain.from_iterable(self._views))
        if len(now) == len(self._values) and all(map(is_, now, self._values)):
            return {}
        return {
            (number, name): old.get(name, _ABSENT)
            for number, (table, old) in enumerate(zip(self._tables, self._committed, strict=True))
            if len(table) != len(old) or not all(map(is_, table.values(), old.values()))
            for name in table.keys() | old.keys()
            if table.get(name, _ABSENT) is not old.get(name, _ABSENT)
            if (number, name) not in self.free and self._is_own((number, name))
        }

    def tensors(self) -> dict[Key, Tensor]:
        return dict(self._tensors)

    @contextmanager
    def altering(self, unsaved: Callable[[str], None]) -> Iterator[None]:
        """What changes within it becomes part of the state, or is reported as `unsaved`."""
        marks = [_mark(tensor) for _, tensor in self._tensors]
        contents = {key: copy.deepcopy(self.get(key)) for key in self._containers}
        outside = self._outside()
        flags = [parameter.requires_grad for parameter in self._parameters.values()]
        yield
        pairs = zip(self._tensors, marks, strict=True)
        changed = {key: tensor for (key, tensor), mark in pairs if _mark(tensor) != mark}
        changed |= {key: old for key, old in contents.items() if repr(old) != repr(self.get(key))}
        for name in {name for name, _ in outside.items() ^ self._outside().items()}:
            unsaved(f"after_step changed {name}, which no checkpoint holds; keep it in state=")
        rebound = self.rebound()
        changed |= {key: old for key, old in rebound.items() if not equal(old, self.get(key))}
        self._origins = changed | self._origins
        both = zip(self._parameters.items(), flags, strict=True)
        self._flipped.update(name for (name, p), flag in both if p.requires_grad != flag)
        if rebound:
            self.commit()

    def state_dict(self) -> dict[str, Any]:
        values = {self.name(key): self.get(key) for key in sorted(self._origins)}
        flags = {name: self._parameters[name].requires_grad for name in sorted(self._flipped)}
        values = {name: value for name, value in values.items() if codec.can_store(value)}
        return {"values": values, "requires_grad": flags} if values or flags else {}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        for key, origin in self._origins.items():
            self.put(key, origin)
        self._origins = {}
        for name, value in state.get("values", {}).items():
            path, _, attribute = name.rpartition(".")
            number = self._paths.index(path)
            key = (number + (attribute in self._tables[number + 1]), attribute)
            self._origins[key] = origin = self.get(key)
            if isinstance(value, Tensor):
                value = value.to(origin.device if isinstance(origin, Tensor) else device)
            self.put(key, value)
        flags = state.get("requires_grad", {})
        for name in self._flipped | flags.keys():
            self._parameters[name].requires_grad_(flags.get(name, self._flags[name]))
        self._flipped = set(flags)
        self.commit()

    def _is_own(self, key: Key) -> bool:
        """False for a saved buffer, which has its own keeper."""
        return key not in self._saved

    def _outside(self) -> dict[str, str]:
        """What a result depends on, and cannot be saved."""
        shared = sources.shared_values(self._workload) if self.watched else {}
        hooks = sum(len(p._backward_hooks or ()) for p in self._parameters.values())
        return {name: shared.get(name, "") for name in self.watched} | {"a hook": str(hooks)}


def _is_config(name: str, value: object) -> bool:
    is_named = name in ("config", "cfg", "hparams", "args") or is_dataclass(value)
    return is_named and isinstance(getattr(value, "__dict__", None), dict) and not callable(value)


def _mark(tensor: Tensor) -> tuple[int, bytes]:
    """A write through `.data` is not counted, so a small tensor is known by its values too."""
    is_small = (
        0 < tensor.numel() <= _SMALL and tensor.layout == torch.strided and not tensor.is_meta
    )
    return tensor._version, codec.raw(tensor).tobytes() if is_small else b""


def equal(left: Any, right: Any) -> bool:
    """For plain values. Any other equals only itself."""
    return left is right or (type(left) is type(right) and type(left) in _PLAIN and left == right)

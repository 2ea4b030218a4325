"""An optimizer's state, with what its `state_dict` leaves out: inner optimizers, and the
attributes of all of them and of the objects that help them."""

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flockstep._optimizers import parameters_of
from flockstep._worker import codec, nested
from flockstep._worker.sources import is_plain

# Torch's own, which are in `state_dict` or say nothing of the training.
_USUAL = {
    "state",
    "param_groups",
    "defaults",
    "_opt_called",
    "_step_count",
    "_zero_grad_profile_name",
}


class Hidden:
    def __init__(self, optimizer: Optimizer) -> None:
        self._root = optimizer
        self._all = dict(_within(optimizer, "optimizer", set()))
        self._owners: dict[str, Any] = dict(self._all)
        seen = set(map(id, self._all.values()))
        for path, one in self._all.items():
            self._owners.update(_helpers(one, path, seen))
        self._built = copy.deepcopy({k: v for k, v in self._attributes().items() if is_plain(v)})

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._all.values())

    def state_dict(self) -> dict[str, Any]:
        root = self._root
        if len(self._all) == 1 and type(root).__module__.startswith("torch."):
            return {}
        shown = set(map(id, nested.leaves(root.state_dict())))
        inner = {
            path: optimizer.state_dict()
            for path, optimizer in self._all.items()
            if optimizer is not root and not _is_shown(optimizer.state, shown)
        }
        attributes = {
            key: stored
            for key, value in self._attributes().items()
            if self._is_state(key, value, shown) and codec.can_store(stored := self._named(value))
        }
        return {"inner": inner, "attributes": attributes} if inner or attributes else {}

    def load(self, saved: Mapping[str, Any], hidden: Mapping[str, Any]) -> None:
        """Loads what `state_dict` gave: the optimizer's, and this object's."""
        with self._shared():
            for path, optimizer in self._all.items():
                if path in hidden.get("inner", {}):
                    _load(optimizer, hidden["inner"][path])
                elif optimizer is not self._root:
                    optimizer.state.clear()
            _load(self._root, saved)
        for (path, name), value in (
            copy.deepcopy(self._built) | hidden.get("attributes", {})
        ).items():
            owner = self._owners[path]
            vars(owner)[name] = self._unnamed(value, vars(owner).get(name))

    @contextmanager
    def _shared(self) -> Iterator[None]:
        """Loading makes new groups and a new state, which a wrapper would no longer share."""
        held = [
            (own, own["param_groups"], list(own["param_groups"]), own["state"])
            for own in map(vars, self._all.values())
            if "param_groups" in own and "state" in own
        ]
        yield
        for own, groups, members, state in held:
            for old, new in [
                *zip(members, own["param_groups"], strict=True),
                (state, own["state"]),
            ]:
                if old is not new:
                    old.clear()
                    old.update(new)
            own["param_groups"], own["state"] = groups, state

    def _attributes(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): value
            for path, owner in self._owners.items()
            for name, value in _own_attributes(owner).items()
        }

    def _is_state(self, key: tuple[str, str], value: Any, shown: set[int]) -> bool:
        """A number that has not changed is a hyperparameter, which the workload may edit."""
        if is_plain(value):
            return repr(value) != repr(self._built.get(key))
        leaves = list(nested.leaves(value))
        if any(isinstance(leaf, nn.Parameter) for leaf in leaves):
            return False
        return any(isinstance(leaf, Tensor) and id(leaf) not in shown for leaf in leaves)

    def _named(self, value: Any) -> Any:
        """With a parameter's number in its place, where it is a key."""
        if not isinstance(value, Mapping):
            return value
        numbers = {id(p): ("parameter", i) for i, p in enumerate(parameters_of(self._root))}
        return {numbers.get(id(key), key): item for key, item in value.items()}

    def _unnamed(self, value: Any, old: Any) -> Any:
        parameters = parameters_of(self._root)
        value = nested.transform(
            value, lambda x: x.to(parameters[0].device) if isinstance(x, Tensor) and x.dim() else x
        )
        if not isinstance(value, Mapping):
            return value
        keys = {("parameter", i): p for i, p in enumerate(parameters)}
        # The old one may make its entries by default.
        table = old if isinstance(old, dict) else {}
        table.clear()
        table.update({keys.get(key, key): item for key, item in value.items()})
        return table


def _within(optimizer: Optimizer, path: str, seen: set[int]) -> Iterator[tuple[str, Optimizer]]:
    seen.add(id(optimizer))
    yield path, optimizer
    for name, value in vars(optimizer).items():
        for number, leaf in enumerate(nested.leaves(value) if name not in _USUAL else ()):
            if isinstance(leaf, Optimizer) and id(leaf) not in seen:
                yield from _within(leaf, f"{path}.{name}.{number}", seen)


def _own_attributes(owner: Any) -> dict[str, Any]:
    is_optimizer = isinstance(owner, Optimizer)
    return {
        name: value
        for name, value in vars(owner).items()
        if not is_optimizer or (name not in _USUAL and not name.endswith("_hooks"))
    }


def _helpers(owner: Any, path: str, seen: set[int], depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The objects of the user's own classes that `owner` holds, such as a tracker of norms."""
    for name, value in _own_attributes(owner).items() if depth else ():
        held = [value] if hasattr(value, "__dict__") else nested.leaves(value)
        for number, leaf in enumerate(held):
            if id(leaf) not in seen and _is_helper(leaf):
                seen.add(id(leaf))
                yield (own := f"{path}.{name}.{number}"), leaf
                yield from _helpers(leaf, own, seen, depth - 1)


def _is_helper(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "flockstep")
    is_other = isinstance(value, nn.Module | Tensor | Enum | type)
    return hasattr(value, "__dict__") and not is_foreign and not is_other


def _is_shown(state: Any, shown: set[int]) -> bool:
    return all(id(leaf) in shown for leaf in nested.leaves(state))


def _load(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    # Torch casts the state to each parameter's type and ignores its strides. That is undone.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        optimizer.load_state_dict(dict(saved))
    parameters = parameters_of(optimizer)
    for index, parameter in enumerate(parameters):
        for key, value in saved.get("state", {}).get(index, {}).items():
            state = optimizer.state[parameter]
            if not isinstance(value, Tensor):
                state[key] = value if isinstance(value, str) else state[key]
            elif value.shape == parameter.shape and not parameter.is_contiguous():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif value.dtype != state[key].dtype:
                state[key] = value.to(state[key].device)

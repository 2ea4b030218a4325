"""This worker's share of the optimizer's state, under `--shard optimizer`.

Invariant: but for the tensors' values, the optimizer's `state` is the same in every worker, down to
its order. The state of a unit that is held elsewhere has tensors on the `meta` device.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flockstep._optimizers import members, parameters_of
from flockstep._worker import codec, nested
from flockstep._worker.channel import Message
from flockstep._worker.inventory import Inventory
from flockstep._worker.masters import Masters

# The tensors of a parameter's size that these keep. Any other is taken to keep none.
_SLOTS = dict.fromkeys(["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop"], 2)
_SLOTS |= dict.fromkeys(["Adagrad", "RMSprop", "Muon", "ASGD"], 1)


class Shares:
    def __init__(self, optimizer: Optimizer, inventory: Inventory, masters: Masters) -> None:
        self._optimizer, self._masters = optimizer, masters
        self._units = list(inventory.parameters.values())
        self._owners = {p: one for one in members(optimizer) for p in parameters_of(one)}
        self.is_partial = False
        """It holds all, until it is told which."""
        self._away: set[Tensor] = set()
        self._before: dict[Tensor, str] = {}
        self._known: list[int] = []
        self._unstepped: set[Tensor] = set()

    def describe(self, *, is_sharded: bool) -> list[Message]:
        """As `Unit` in `sharing.rs`. A worker may be refused by these sizes, so none is a guess."""
        numbers = {p: number for number, p in enumerate(parameters_of(self._optimizer))}

        def unit(parameter: Tensor) -> Message:
            has_master = self._masters.is_narrow(parameter)
            slots = _slots(self._owners.get(parameter)) if parameter.requires_grad else 0
            return {
                # One that joins the optimizer later has no number yet, and is never shared out.
                "prefix": f"optimizer.state.{numbers.get(parameter, 'later')}.",
                "rounded_to": codec.DTYPES[parameter.dtype] if has_master else None,
                # The shares of an unknown optimizer must be even too.
                "bytes": parameter.numel() * max(4 * (slots + has_master), int(is_sharded)),
            }

        return list(map(unit, self._units))

    def hold(self, units: Collection[int]) -> None:
        held = {self._units[unit] for unit in units}
        self._away, self.is_partial = set(self._units) - held, True
        self._masters.keep(held)
        for parameter in self._away:
            if parameter in (state := self._owners[parameter].state):
                state[parameter] = _hollow(state[parameter])

    def gain(self, units: Collection[int]) -> None:
        """Their state is hollow until it is loaded."""
        self.hold([n for n, p in enumerate(self._units) if n in units or self._holds(p)])

    @contextmanager
    def loading(self, saved: dict[str, Any]) -> Iterator[None]:
        """Around the loading of a `state_dict`, from which it takes what is not to be loaded."""
        parameters, whole = parameters_of(self._optimizer), saved.get("state", {})
        others = {number for number, p in enumerate(parameters) if p in self._away}
        away = {number for number, own in whole.items() if number in others or is_hollow(own)}
        if away:
            saved["state"] = {n: own for n, own in whole.items() if n not in away}
        yield
        for number, own in whole.items() if away else ():
            state, parameter = self._owners[parameters[number]].state, parameters[number]
            state[parameter] = _hollow(own) if number in away else state.pop(parameter)

    def begin(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Gives those of a step's `gradients` that are for its own units."""
        own = {p: gradient for p, gradient in gradients.items() if self._holds(p)}
        self._before, self._unstepped = {p: self._form(p) for p in own}, self._away
        self._known = [len(one.state) for one in members(self._optimizer)]
        return own

    def idle(self, gradients: Collection[Tensor]) -> list[Optimizer]:
        """Those of several optimizers that have a gradient in this step, though none here."""
        busy = {id(self._owners[p]) for p in gradients if self._holds(p)}
        owners = {id(one): one for one in map(self._owners.__getitem__, gradients)}
        return [
            one for key, one in owners.items() if key not in busy and one is not self._optimizer
        ]

    def publish(self, units: Collection[int], places: Sequence[Tensor]) -> str:
        for number, place in enumerate(places):
            if number in units:
                place.copy_(self._units[number].detach())
            else:
                place.fill_(-0.0)
        notes = []
        for unit in units:
            parameter = self._units[unit]
            if parameter in self._before and self._form(parameter) != self._before[parameter]:
                notes.append(json.dumps([unit, _outline(self._state(parameter))]) + "\n")
        return "".join(notes)

    def follow(self, notes: str) -> None:
        """Takes what the step has changed of the forms of the others' state."""
        for unit, outline in map(json.loads, notes.splitlines()):
            if not self._holds(parameter := self._units[unit]):
                self._owners[parameter].state[parameter] = _from_outline(outline)
        # One optimizer would have made the new entries in the order of its parameters.
        for one, known in zip(members(self._optimizer), self._known, strict=True):
            new = set(list(one.state)[known:])
            for parameter in (p for p in parameters_of(one) if p in new):
                one.state[parameter] = one.state.pop(parameter)

    def adopt(self, places: Sequence[Tensor]) -> None:
        """It keeps the weights that it has made itself, so that a check can compare them."""
        for parameter, place in zip(self._units, places, strict=False):
            if parameter in self._unstepped:
                parameter.detach().copy_(place)

    def _holds(self, parameter: Tensor) -> bool:
        return parameter not in self._away

    def _state(self, parameter: Tensor) -> Any:
        return self._owners[parameter].state.get(parameter)

    def _form(self, parameter: Tensor) -> str:
        def shape(leaf: Any) -> Any:
            return (leaf.dtype, leaf.shape) if isinstance(leaf, Tensor) else leaf

        return repr(nested.transform(self._state(parameter), shape))


def is_hollow(state: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in nested.leaves(state))


def _hollow(state: Any) -> Any:
    return nested.transform(
        state, lambda leaf: leaf.to("meta") if isinstance(leaf, Tensor) else leaf
    )


def _outline(state: Any) -> Any:
    encoder = codec.Encoder()
    form = encoder.encode(state, "the optimizer's state")
    return form, {name: [codec.DTYPES[t.dtype], t.shape] for name, t in encoder.tensors.items()}


def _from_outline(outline: Any) -> Any:
    form, tensors = outline
    return codec.Decoder(lambda name: codec.absent(*tensors[name])).decode(form)


def _slots(optimizer: Optimizer | None) -> int:
    if isinstance(optimizer, torch.optim.SGD):
        return bool(optimizer.defaults["momentum"])
    kind = type(optimizer)
    return _SLOTS.get(kind.__name__, 0) if kind.__module__.startswith("torch.") else 0

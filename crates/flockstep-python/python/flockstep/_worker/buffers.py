"""A model's buffers, such as BatchNorm's statistics, and how a step combines their values.

Invariants:
- Between requests, every buffer holds its committed value. Whatever runs the model then rewinds
  them. Kernels write statistics without counting a version, so only the values can tell which have
  changed. They are compared on the device, all of one type and rule at once.
- Floats that are added go through the step's tree, as gradients do. All else goes in the subtrees'
  notes, and is combined by operations whose order does not matter.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._worker.inventory import Inventory
from flockstep._worker.readings import Readings

RULES = ("mean", "sum", "max", "min", "first")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "first": lambda first, _: first,
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Rule:
    """How the values after each micro-batch make the step's."""

    name: str = "same"
    """One of `RULES`. By default a buffer must stay, or change alike in every micro-batch."""
    decay: float = 1.0
    """Under `sum`, each micro-batch adds to the old value times this."""
    by_samples: bool = False
    """Under `mean`, whether a short micro-batch counts for less."""


class _Group:
    """Buffers of one type and rule, and their committed values in one tensor."""

    def __init__(self, rule: Rule, indices: list[int], buffers: list[Tensor]) -> None:
        self.rule, self.indices = rule, indices
        self._shapes = [buffers[index].shape for index in indices]
        self.committed = self.join(buffers)
        self.parts = self.split(self.committed)
        self.is_added = rule.name in ("mean", "sum") and self.committed.is_floating_point()

    def join(self, buffers: list[Tensor]) -> Tensor:
        return torch.cat([buffers[index].detach().reshape(-1) for index in self.indices])

    def split(self, joined: Tensor) -> dict[int, Tensor]:
        parts = joined.split([shape.numel() for shape in self._shapes])
        return dict(zip(self.indices, map(Tensor.view, parts, self._shapes), strict=True))

    def flags(self, mask: Tensor, readings: Readings) -> Callable[[], list[int]]:
        """The buffers that have a true element in `mask`."""
        raw = readings.raw(torch.stack([part.any() for part in self.split(mask).values()]))
        return lambda: [index for index, flag in zip(self.indices, raw(), strict=True) if flag]


class Changes:
    """What the micro-batches of one subtree did to the buffers."""

    def __init__(self) -> None:
        self.micro_batches = self.samples = 0
        self.values: dict[_Group, Tensor] = {}
        """Those that are not added, combined so far."""
        self.changed: dict[_Group, Tensor] = {}
        self.unlike: dict[_Group, Tensor] = {}
        """Where micro-batches disagree that have no rule."""

    def read(self, readings: Readings) -> Callable[[], tuple[list[int], str]]:
        """The added buffers that changed, and a line of notes on the others."""
        changed = {group: group.flags(mask, readings) for group, mask in self.changed.items()}
        unlike = [group.flags(mask, readings) for group, mask in self.unlike.items()]
        ruled = {g.indices[0]: readings.raw(v) for g, v in self.values.items() if g not in changed}

        def get() -> tuple[list[int], str]:
            added, same = [], dict[int, str]()
            for group, flags in changed.items():
                if group.is_added:
                    added += flags()
                elif indices := flags():
                    parts = group.split(self.values[group])
                    same |= {index: _text(Readings().raw(parts[index])()) for index in indices}
            note = {
                "ruled": {first: _text(raw()) for first, raw in ruled.items()},
                "same": same,
                "samples": self.samples,
                "unlike": [index for flags in unlike for index in flags()],
            }
            line = json.dumps(note | {"micro_batches": self.micro_batches}) + "\n"
            return sorted(added), line if any(note.values()) else ""

        return get


class ModelBuffers:
    """Those that have a place in the layout and then the others, numbered from 0."""

    def __init__(self, inventory: Inventory) -> None:
        self.sites = inventory.averaged | inventory.exact
        self._averaged = len(inventory.averaged)
        self._bound = [site.get() for site in self.sites.values()]
        self._shapes = [tensor.shape for tensor in self._bound]
        self.follow({})

    def follow(self, rules: Mapping[str, Rule]) -> None:
        """Sets the rules, by the buffers' names."""
        kinds: dict[tuple[Rule, torch.dtype], list[int]] = {}
        for index, (name, tensor) in enumerate(zip(self.sites, self._bound, strict=True)):
            kinds.setdefault((rules.get(name, Rule()), tensor.dtype), []).append(index)
        self._groups = [_Group(rule, own, self._bound) for (rule, _), own in kinds.items()]

    @torch.no_grad()
    def commit(self) -> None:
        """Takes the present values as the committed ones."""
        self._bound = self._present()
        for group in self._groups:
            group.committed.copy_(group.join(self._bound))

    @torch.no_grad()
    def note(self, changes: Changes, samples: int) -> list[Tensor | None]:
        """Adds a micro-batch that counts to `changes`, and gives its terms of the step's sum."""
        present, terms = self._present(), dict[int, Tensor]()
        changes.micro_batches += 1
        changes.samples += samples * any(group.rule.by_samples for group in self._groups)
        for group in self._groups:
            now, rule, so_far = group.join(present), group.rule, changes.values.get(group)
            if group.is_added:
                _mark(changes.changed, group, now, group.committed)
                now = now.to(torch.float32)
                if rule.name == "sum":
                    now -= rule.decay * group.committed.float()
                terms |= group.split(now * samples if rule.by_samples else now)
            elif rule.name in _COMBINE:
                now = now - group.committed if rule.name == "sum" else now
                changes.values[group] = now if so_far is None else _COMBINE[rule.name](so_far, now)
            elif so_far is None:
                changes.values[group] = now
                _mark(changes.changed, group, now, group.committed)
            else:
                _mark(changes.unlike, group, now, so_far)
        return [terms.get(index) for index in range(self._averaged)] if terms else []

    def rewind(self) -> None:
        """Puts the committed values back."""
        for site, now, bound in zip(self.sites.values(), self._present(), self._bound, strict=True):
            if now is not bound:
                setattr(site.module, site.attribute, bound)
        for group in self._groups:
            self._write(group.parts)

    @torch.no_grad()
    def assign(self, sums: dict[int, Tensor], notes: list[str], micro_batches: int) -> None:
        """Gives the buffers the values of a step."""
        lines = [json.loads(line) for line in notes]
        values = self._agreed(lines, micro_batches)
        for group in self._groups:
            rule, own = group.rule, {i: sums[i] for i in group.indices if i in sums}
            if own and rule.name == "mean":
                samples = sum(line["samples"] for line in lines)
                torch._foreach_div_(
                    list(own.values()), samples if rule.by_samples else micro_batches
                )
            elif own:
                own = {i: total + rule.decay * group.parts[i].float() for i, total in own.items()}
            elif rule.name in _COMBINE and not group.is_added:
                texts = [line["ruled"][str(group.indices[0])] for line in lines]
                joined = reduce(_COMBINE[rule.name], map(partial(_tensor, group.committed), texts))
                own = group.split(joined + group.committed if rule.name == "sum" else joined)
            values |= own
        self._write(values)

    def _agreed(self, lines: list[Any], micro_batches: int) -> dict[int, Tensor]:
        """The new values of the buffers that have no rule."""
        unlike, values = {index for line in lines for index in line["unlike"]}, {}
        for key in {key for line in lines for key in line["same"]}:
            text = next(line["same"][key] for line in lines if key in line["same"])
            alike = sum(line["micro_batches"] for line in lines if line["same"].get(key) == text)
            if alike < micro_batches:
                unlike.add(int(key))
            values[int(key)] = _tensor(self._bound[int(key)], text)
        if unlike:
            raise no_rule(list(self.sites)[min(unlike)], "has begun to change with the data")
        return values

    def _write(self, values: Mapping[int, Tensor]) -> None:
        # One that was expanded from a smaller tensor cannot be written, and so has not been.
        if own := [index for index in values if not is_expanded(self._bound[index])]:
            buffers = [self._bound[index].detach() for index in own]
            torch._foreach_copy_(buffers, [values[index] for index in own])

    def _present(self) -> list[Tensor]:
        present = [site.get() for site in self.sites.values()]
        for name, now, shape in zip(self.sites, present, self._shapes, strict=True):
            if now is None or now.shape != shape:
                raise UsageError(
                    f"the buffer {name} has changed its shape from {tuple(shape)}; "
                    "register a cache with persistent=False"
                )
        return present


def no_rule(name: str, why: str) -> UsageError:
    return UsageError(
        f"the buffer {name} {why}, and no rule is known that makes one large batch's value of its "
        f"micro-batches'. Name one of {', '.join(RULES)} with buffers={{{name!r}: RULE}}, or "
        "train with --micro-batches 1"
    )


def bits(tensor: Tensor) -> Tensor:
    """For comparisons in which a NaN equals itself."""
    return tensor.view(_BITS[tensor.element_size()])


def is_expanded(tensor: Tensor) -> bool:
    return any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True))


def _mark(masks: dict[_Group, Tensor], group: _Group, left: Tensor, right: Tensor) -> None:
    differs = bits(left) != bits(right)
    masks[group] = differs | masks[group] if group in masks else differs


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _tensor(like: Tensor, text: str) -> Tensor:
    values = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=like.dtype)
    return values.view(like.shape).to(like.device, non_blocking=True)

"""Gradient slots. Each has an `f32` tensor for each entry of the layout, or `None` for zeros.

On a CPU, the slot that will be exported lives in one of the runtime's buffers, and each gradient
is moved there as the backward pass produces it. Any other slot holds autograd's own tensors. So
`m` micro-batches cost one copy and `m - 1` additions, and an export costs nothing. On a GPU every
slot stays there, and leaves in a few buckets.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from flockstep._worker import memory
from flockstep._worker.inventory import Inventory
from flockstep._worker.memory import Buffer


@dataclass
class Slot:
    entries: list[Tensor | None]
    home: Buffer | None
    touched: set[int] = field(default_factory=set)
    storages: set[int] = field(default_factory=set)


class Slots:
    def __init__(self, inventory: Inventory, device: torch.device) -> None:
        self._shapes = inventory.shapes
        self._zero = torch.zeros(1, dtype=torch.float32, device=device)
        self._slots: dict[int, Slot] = {}
        self._filling: Slot | None = None
        for index, parameter in enumerate(inventory.parameters.values()):
            parameter.grad = None
            parameter.register_post_accumulate_grad_hook(partial(self._collect, index))
        for parameter in inventory.frozen.values():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(_discard)

    def clear(self, number: int) -> None:
        self._slots.pop(number, None)

    def backward(self, loss: Tensor, number: int, home: Buffer | None) -> set[int]:
        """Fills a slot with the gradient of `loss`, and returns the parameters that have one."""
        entries: list[Tensor | None] = [None] * len(self._shapes)
        if home is not None:
            entries = list(home.entries(self._shapes))
        self._slots[number] = self._filling = slot = Slot(entries, home)
        try:
            # A loss that depends on no parameter touches none, which the runtime reports.
            if loss.requires_grad:
                torch.autograd.backward(loss)
        finally:
            self._filling = None
        return set(slot.touched)

    def complete(self, number: int, buffers: Sequence[Tensor]) -> None:
        """Writes the values of the `buffers`, and the zeros of untouched parameters."""
        slot, first = self._slots[number], len(self._shapes) - len(buffers)
        for index, entry in enumerate(slot.entries):
            if index >= first and entry is None:
                slot.entries[index] = buffers[index - first].to(torch.float32, copy=True)
            elif index >= first and entry is not None:
                entry.copy_(buffers[index - first])
            elif entry is not None and index not in slot.touched:
                entry.zero_()

    def add(self, into: int, source: int) -> None:
        total, other = self._slots[into], self._slots.pop(source)
        sums, terms = [], []
        for index, (entry, term) in enumerate(zip(total.entries, other.entries, strict=True)):
            if term is not None and entry is not None:
                sums.append(entry)
                terms.append(term)
            elif term is not None:
                total.entries[index] = term if other.home is None else term.clone()
        if sums:
            torch._foreach_add_(sums, terms)

    def export(self, number: int, buffer: Buffer) -> None:
        slot = self._slots.pop(number)
        if slot.home is not buffer:
            for place, entry in zip(buffer.entries(self._shapes), slot.entries, strict=True):
                if entry is None:
                    place.zero_()
                else:
                    place.copy_(entry)

    def export_part(self, number: int, part: range, buffer: Buffer) -> None:
        """Joins the entries of `part` where they are, so that they make one transfer."""
        entries, flat = self._slots[number].entries, []
        for index in part:
            entry, entries[index] = entries[index], None
            size = self._shapes[index].numel()
            flat.append(self._zero.expand(size) if entry is None else entry.reshape(size))
        joined = flat[0] if len(flat) == 1 else torch.cat(flat)
        start = 4 * sum(shape.numel() for shape in self._shapes[: part.start])
        memory.view(buffer.bytes, start, torch.float32, joined.shape).copy_(joined)

    def _collect(self, index: int, parameter: Tensor) -> None:
        slot, gradient = self._filling, parameter.grad
        parameter.grad = None
        if slot is None or gradient is None:
            return
        gradient, entry = gradient.to_dense(), slot.entries[index]
        if entry is None:
            # Autograd may give two parameters views of the same memory, and `add` writes in place.
            storage = gradient.untyped_storage().data_ptr()
            slot.entries[index] = kept = gradient.to(torch.float32, copy=storage in slot.storages)
            slot.storages.add(kept.untyped_storage().data_ptr())
        elif index in slot.touched:
            # Reentrant checkpointing runs a backward pass for each segment.
            entry.add_(gradient)
        else:
            entry.copy_(gradient)
        slot.touched.add(index)


def _discard(parameter: Tensor) -> None:
    parameter.grad = None

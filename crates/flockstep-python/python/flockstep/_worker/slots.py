"""The partial sums of a subtree: a stack of slots, each with a tensor or `None` for each entry.

A slot holds autograd's own tensors, so `m` micro-batches cost `m - 1` additions and no copy. In the
last backward pass of a sum that is exported, each bucket is finished and sent as soon as all its
gradients have come. The bottom slot lives in its destination, if that is on the device.

Under reentrant checkpointing a parameter gets several gradients in one pass, and an unused one gets
none. So a bucket waits for as many as any earlier pass gave. One more after that spoils the sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._worker.device import Device
from flockstep._worker.inventory import Inventory
from flockstep._worker.means import Finiteness
from flockstep._worker.outbox import Destination
from flockstep._worker.packing import Packing

Slot = list[Tensor | None]


@dataclass(frozen=True)
class Place:
    """A micro-batch's place in its subtree: the fields of the runtime's `Pass`."""

    slot: int = 0
    chained: bool = False
    merges: int = 0
    last: bool = True

    @property
    def first(self) -> bool:
        return self.slot == 0 and not self.chained


class Slots:
    def __init__(self, inventory: Inventory, packing: Packing, device: Device) -> None:
        self._device, self._buckets = device, packing.buckets
        self._entries, self._parameters = len(inventory.shapes), len(inventory.parameters)
        self._bucket_of = {i: n for n, bucket in enumerate(self._buckets) for i in bucket.entries}
        self._usual = [0] * self._parameters
        """The most gradients that each parameter has got in one pass."""
        self.clear()
        for index, parameter in enumerate(inventory.parameters.values()):
            # One that is frozen for now keeps the hook, but cannot be given one.
            is_trained = parameter.requires_grad
            parameter.requires_grad_()
            parameter.register_post_accumulate_grad_hook(partial(self._collect, index))
            parameter.requires_grad_(is_trained)
        for name, parameter in inventory.rivals:
            parameter.register_post_accumulate_grad_hook(partial(self._note_rival, name))
        for parameter in inventory.frozen.values():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(_discard)

    def clear(self) -> None:
        self._stack: list[Slot] = []
        self._outbox: Destination | None = None
        self.touched: set[int] = set()
        self.spoiled = self._collecting = False

    def start(self, place: Place, outbox: Destination | None) -> None:
        """Begins a pass, which goes on with `backward` if it counts, and then with `finish`."""
        self._place, self._outbox = place, outbox
        if not place.chained:
            self._stack.append([None] * self._entries)
        self._got = [0] * self._parameters
        self._stray: str | None = None
        self._sent, self._awaited = 0, []
        if place.last:
            self.finiteness = Finiteness(self._device)
        if place.last and outbox is not None:
            # The last bucket always waits for the end of the pass.
            early = self._buckets[:-1]
            self._awaited = [sum(self._usual[i] for i in bucket.entries) for bucket in early]

    def backward(self, loss: Tensor, factor: float | Tensor | None, *, borrowed: bool) -> None:
        """Keeps the gradients times `factor`. If `borrowed`, the next pass has their memory."""
        self._collecting, self._borrowed, self._factor = True, borrowed, factor
        self._storages: set[int] = set()
        try:
            # A loss that depends on no parameter touches none, which the runtime reports.
            if loss.requires_grad:
                torch.autograd.backward(loss)
        finally:
            self._collecting = False
        self.touched.update(index for index, got in enumerate(self._got) if got)

    def check_no_stray(self) -> None:
        """Refuses a pass that made a gradient which no step would use."""
        if self._stray is not None:
            raise UsageError(self._stray)

    @torch.no_grad()
    def finish(self, buffers: Sequence[Tensor | None]) -> None:
        """Adds the values of the `buffers` if the pass counts, and makes its merges."""
        if buffers:
            values: Slot = [*[None] * self._parameters, *buffers]
            _add(self._stack[-1], values, range(self._parameters, self._entries))
        if self._place.last and self._outbox is not None:
            while self._sent < len(self._buckets):
                self._send_bucket(self._outbox)
            self._stack.clear()
            return
        sums = self._merge(range(self._entries))
        del self._stack[len(self._stack) - self._place.merges :]
        if self._place.last:
            self.finiteness.check([total for total in sums if total is not None])

    def take(self) -> Slot:
        """The sum of a subtree that was not exported."""
        return self._stack.pop()

    def _collect(self, index: int, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if not self._collecting:
            self._stray = (
                "the loss calls backward() itself, and that gradient would be lost: add its term "
                "to the loss that is returned, or use torch.autograd.grad"
            )
            return
        self._got[index] += 1
        bucket, unusual = self._bucket_of[index], self._got[index] > self._usual[index]
        if unusual:
            self._usual[index] = self._got[index]
        if bucket < self._sent:
            self.spoiled = True
            return
        if gradient.layout != torch.strided:
            gradient = _dense(gradient)
        self._keep(index, gradient if self._factor is None else gradient.float() * self._factor)
        if self._outbox is not None and bucket < len(self._awaited):
            # After an unusual gradient there may be any number more, so its bucket never gets to 0.
            self._awaited[bucket] = -1 if unusual else self._awaited[bucket] - 1
            while not unusual and self._sent < len(self._awaited) and not self._awaited[self._sent]:
                self._send_bucket(self._outbox)

    def _note_rival(self, name: str, _: Tensor) -> None:
        self._stray = (
            f"the loss has a gradient for the parameters of the optimizer state[{name!r}], which "
            "is never stepped: give them to optimizer= too, as a group of their own"
        )

    def _keep(self, index: int, gradient: Tensor) -> None:
        slot = self._stack[-1]
        if (total := slot[index]) is not None:
            total.add_(gradient.to(torch.float32))
        elif self._outbox is not None and self._outbox.is_on_device and len(self._stack) == 1:
            slot[index] = self._outbox.places[index].copy_(gradient)
        else:
            # Autograd may give two parameters views of the same memory, and sums are made in place.
            storage = gradient.untyped_storage().data_ptr()
            shared = self._borrowed or storage in self._storages
            slot[index] = gradient.to(torch.float32, copy=shared)
            self._storages.add(storage)

    def _merge(self, entries: Sequence[int]) -> Slot:
        """Makes the pass's merges for `entries`, and returns their sums."""
        top, bottom = len(self._stack) - 1, len(self._stack) - 1 - self._place.merges
        for number in range(top, bottom, -1):
            _add(self._stack[number - 1], self._stack[number], entries)
        return [self._stack[bottom][index] for index in entries]

    def _send_bucket(self, outbox: Destination) -> None:
        bucket = self._buckets[self._sent]
        self._sent += 1
        sums = self._merge(bucket.entries)
        self.finiteness.check([total for total in sums if total is not None])
        outbox.send(bucket, sums)
        for index in bucket.entries:
            self._stack[0][index] = None


def _add(into: Slot, source: Slot, entries: Sequence[int]) -> None:
    """Moves the `entries` of `source` to `into`, where they are added to what that has."""
    sums, terms = [], []
    for index in entries:
        total, term, source[index] = into[index], source[index], None
        if total is None:
            into[index] = term
        elif term is not None:
            sums.append(total)
            terms.append(term)
    if sums:
        torch._foreach_add_(sums, terms)


def _dense(sparse: Tensor) -> Tensor:
    """Rows that were not looked up are -0.0. That survives any sum, and no other row becomes it."""
    sparse = sparse.to_sparse_coo().coalesce()
    dense = torch.full(sparse.shape, -0.0, dtype=sparse.dtype, device=sparse.device)
    dense[tuple(sparse.indices())] = sparse.values() + 0.0
    return dense


def _discard(parameter: Tensor) -> None:
    parameter.grad = None

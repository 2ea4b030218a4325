"""A model's buffers, such as BatchNorm's statistics.

Invariant: between requests, every buffer holds its committed value. Whatever runs the model then
rewinds them. Kernels write statistics without counting a version, so only the values can tell which
have changed. They are compared on the device, all of one type at once.
"""

import base64
import json
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._worker.inventory import Inventory
from flockstep._worker.readings import Readings

# An exact buffer up to this size is read before it is known to have changed, which saves a wait.
_SMALL_BYTES = 4096


class _Group:
    """Buffers of one type, and their committed values in one tensor."""

    def __init__(self, indices: list[int], buffers: list[Tensor], *, exact: bool) -> None:
        self.indices, self.exact = indices, exact
        self._shapes = [buffers[index].shape for index in indices]
        self.committed = self.join(buffers)
        self.parts = self.split(self.committed)

    def join(self, buffers: list[Tensor]) -> Tensor:
        return torch.cat([buffers[index].detach().reshape(-1) for index in self.indices])

    def split(self, joined: Tensor) -> dict[int, Tensor]:
        parts = joined.split([shape.numel() for shape in self._shapes])
        return dict(zip(self.indices, map(Tensor.view, parts, self._shapes), strict=True))


class Changes:
    """What the micro-batches of one subtree did to the buffers."""

    def __init__(self) -> None:
        self.differs: dict[_Group, Tensor] = {}
        self.exact: dict[int, Tensor] = {}
        """After the first micro-batch that counts."""

    def read(self, readings: Readings) -> Callable[[], tuple[list[int], str]]:
        """The averaged buffers that changed, and the exact ones with their values, as text."""
        flags = {
            group: readings.raw(torch.stack([part.any() for part in group.split(mask).values()]))
            for group, mask in self.differs.items()
        }
        values = {
            index: readings.raw(value) if value.nbytes <= _SMALL_BYTES else partial(_raw, value)
            for index, value in self.exact.items()
        }

        def get() -> tuple[list[int], str]:
            changed = sorted(
                index
                for group, raw in flags.items()
                for index, flag in zip(group.indices, raw(), strict=True)
                if flag
            )
            exact = {i: base64.b64encode(values[i]()).decode() for i in changed if i in values}
            return [i for i in changed if i not in values], json.dumps(exact) if exact else ""

        return get


class ModelBuffers:
    """The averaged buffers and then the exact ones, numbered from 0."""

    def __init__(self, inventory: Inventory) -> None:
        self._sites = inventory.averaged | inventory.exact
        self._averaged = len(inventory.averaged)
        self._bound = [site.get() for site in self._sites.values()]
        self._shapes = [tensor.shape for tensor in self._bound]
        kinds: dict[tuple[bool, torch.dtype], list[int]] = {}
        for index, tensor in enumerate(self._bound):
            kinds.setdefault((index >= self._averaged, tensor.dtype), []).append(index)
        self._groups = [_Group(own, self._bound, exact=kind[0]) for kind, own in kinds.items()]

    @torch.no_grad()
    def commit(self) -> None:
        """Takes the present values as the committed ones."""
        self._bound = self._present()
        for group in self._groups:
            group.committed.copy_(group.join(self._bound))

    @torch.no_grad()
    def note(self, changes: Changes) -> list[Tensor]:
        """Adds a micro-batch that counts to `changes`, and gives the averaged buffers in `f32`."""
        present, averaged = self._present(), dict[int, Tensor]()
        for group in self._groups:
            if group.exact and group in changes.differs:
                continue
            now = group.join(present)
            differs, before = now != group.committed, changes.differs.get(group)
            changes.differs[group] = differs if before is None else differs | before
            if group.exact:
                changes.exact |= group.split(now)
            else:
                averaged |= group.split(now.to(torch.float32))
        return [averaged[index] for index in range(self._averaged)]

    def rewind(self) -> None:
        """Puts the committed values back."""
        for site, now, bound in zip(
            self._sites.values(), self._present(), self._bound, strict=True
        ):
            if now is not bound:
                setattr(site.module, site.attribute, bound)
        for group in self._groups:
            # One that was expanded from a smaller tensor cannot be written, and so has not been.
            own = [index for index in group.indices if not _is_expanded(self._bound[index])]
            if own:
                buffers = [self._bound[index].detach() for index in own]
                torch._foreach_copy_(buffers, [group.parts[index] for index in own])

    @torch.no_grad()
    def assign(self, means: dict[int, Tensor], exact: str) -> None:
        for index, mean in means.items():
            self._bound[index].copy_(mean)
        for index, text in json.loads(exact or "{}").items():
            buffer = self._bound[int(index)]
            values = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=buffer.dtype)
            buffer.copy_(values.view(buffer.shape), non_blocking=True)

    def _present(self) -> list[Tensor]:
        present = [site.get() for site in self._sites.values()]
        for name, now, shape in zip(self._sites, present, self._shapes, strict=True):
            if now is None or now.shape != shape:
                raise UsageError(
                    f"the buffer {name} has changed its shape from {tuple(shape)}; "
                    "register a cache with persistent=False"
                )
        return present


def _is_expanded(tensor: Tensor) -> bool:
    return any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True))


def _raw(tensor: Tensor) -> bytes:
    return Readings().raw(tensor)()

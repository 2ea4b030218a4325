"""Everything that training changes, as the runtime's named tensors and small values."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flockstep._errors import UsageError
from flockstep._worker.attributes import Attributes
from flockstep._worker.codec import Decoder, Encoder
from flockstep._worker.feed.source import Source
from flockstep._worker.inventory import Inventory, place, saved_tensors
from flockstep._worker.masters import Masters
from flockstep._worker.shares import Shares
from flockstep._worker.stepper import Stepper
from flockstep._workload import Workload


@dataclass
class Snapshot:
    """Its tensors are borrowed: from the replica when saving, and from a buffer when loading."""

    model: dict[str, Tensor]
    state: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    discard: Callable[[Tensor], None] = lambda _: None
    """Frees a tensor that will not be read again, so that a load never holds the state twice."""

    def take(self, name: str, device: torch.device | None = None) -> Tensor:
        """A copy of a tensor of `state`, which may be asked for once."""
        if (tensor := self.state[name]).is_meta:
            return tensor
        copy = tensor.to(device or "cpu", copy=True)
        self.discard(tensor)
        return copy


# These parts are left out while they are empty.
_OPTIONAL = {"altered", "hidden", "groups", "stream"}


class State:
    def __init__(
        self,
        workload: Workload,
        inventory: Inventory,
        stepper: Stepper,
        masters: Masters,
        attributes: Attributes,
        train: Source,
        shares: Shares,
    ) -> None:
        self._shares = shares
        self._workload, self._inventory, self._stepper = workload, inventory, stepper
        self._masters, self._attributes, self._train = masters, attributes, train
        self.step = self.epoch = 0
        """Those of the latest update."""
        saved, held = inventory.saved(), self.held_storages()
        frozen = {name: p for name, p in inventory.frozen.items() if name in saved}
        # `after_step` may change a frozen parameter that is in `state`, so that is no constant.
        self._moving = {name: p for name, p in frozen.items() if p.data_ptr() in held}
        self._constant = {name: p for name, p in frozen.items() if name not in self._moving}
        stored = self._own() | self._constant
        names = {place(tensor): name for name, tensor in stored.items()}
        others = {name: names.get(place(t)) for name, t in saved.items() if name not in stored}
        self._aliases = {alias: name for alias, name in others.items() if name is not None}
        # What the model's `state_dict` makes of the rest, such as extra state. It is never loaded.
        self._derived = [name for name, first in others.items() if first is None]

    def snapshot(self) -> Snapshot:
        inventory, encoder = self._inventory, Encoder()
        parts: dict[str, Any] = {
            "progress": (self.step, self.epoch),
            "optimized": self._outside(),
            "extra": {name: module.get_extra_state() for name, module in inventory.extras.items()},
            **self._stepper.state_dict(),
            **{f"state.{name}": held.state_dict() for name, held in self._workload.state.items()},
        }
        optional = {"altered": self._attributes.state_dict(), **self._stepper.extras()}
        optional["stream"] = self._train.state_dict()
        parts |= {name: part for name, part in optional.items() if part}
        values = {
            name: json.dumps(encoder.encode(part, name), separators=(",", ":"))
            for name, part in parts.items()
        }
        saved = inventory.saved() if self._derived else {}
        model = self._model() | {name: saved[name] for name in self._derived}
        return Snapshot(model, encoder.tensors, values)

    @torch.no_grad()
    def load(self, saved: Snapshot) -> None:
        own = self.snapshot()
        _check_names("state", own.values.keys() - _OPTIONAL, saved.values.keys() - _OPTIONAL)
        _check_names("model", own.model, saved.model)
        narrow = {name: p for name, p in self._own().items() if self._masters.is_narrow(p)}
        for name, tensor in own.model.items():
            found = saved.model[name]
            dtypes = (torch.float32, narrow[name].dtype) if name in narrow else (tensor.dtype,)
            if found.dtype not in dtypes or found.shape != tensor.shape:
                raise UsageError(
                    f"{name} was saved as {found.dtype} {tuple(found.shape)}, "
                    f"but the model has {tensor.dtype} {tuple(tensor.shape)}"
                )
        # An object may keep the tensors that it is given, so each goes where its forerunner was.
        devices = {name: tensor.device for name, tensor in own.state.items() if not tensor.is_meta}
        decoder = Decoder(lambda name: saved.take(name, devices.get(name)))
        del own
        parts = {name: decoder.decode(json.loads(text)) for name, text in saved.values.items()}

        for tensor, value in zip(self._outside(), parts["optimized"], strict=True):
            tensor.copy_(value)
        for name, module in self._inventory.extras.items():
            module.set_extra_state(parts["extra"][name])
        with self._shares.loading(parts["optimizer"]):
            self._stepper.load_state_dict(parts)
        for name, held in self._workload.state.items():
            held.load_state_dict(parts[f"state.{name}"])
        # Last, because under `--init` only these are new, and `state` may hold some of them too.
        for name, tensor in self._own().items():
            self._masters.load(tensor, saved.model[name])
            saved.discard(saved.model[name])
        device = next(iter(self._inventory.parameters.values())).device
        self._attributes.load_state_dict(parts.get("altered", {}), device)
        self.step, self.epoch = parts["progress"]
        self._train.load_state_dict(parts.get("stream"), self.step)

    @torch.no_grad()
    def take(self, units: Collection[int], given: Snapshot) -> None:
        """Holds further `units`, whose state and masters are the tensors of `given` that it has."""
        self._shares.gain(units)
        encoder = Encoder()
        form = encoder.encode(self._workload.optimizer.state_dict(), "optimizer")
        tensors = encoder.tensors | {
            n: given.take(n) for n, t in given.state.items() if not t.is_meta
        }
        whole = Decoder(tensors.__getitem__).decode(form)
        with self._shares.loading(whole):
            self._stepper.reload(whole)
        for name, parameter in self._own().items():
            if not given.model[name].is_meta and self._masters.is_narrow(parameter):
                self._masters.load(parameter, given.model[name])

    def weights(self) -> Snapshot:
        """With a tied tensor under its first name only, as safetensors has it."""
        with self._stepper.for_inference():
            saved = saved_tensors(self._workload.model)
            own = {name: tensor for name, tensor in saved.items() if name not in self._aliases}
            if self._stepper.infers_otherwise:
                own = {name: tensor.clone() for name, tensor in own.items()}
        return Snapshot(own)

    def constants(self) -> Snapshot:
        """What `weights` has beyond a snapshot's model. Its values are the tied tensors' names."""
        return Snapshot({name: p.detach() for name, p in self._constant.items()}, {}, self._aliases)

    @torch.no_grad()
    def load_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        _check_names("model", self._constant, tensors)
        for name, parameter in self._constant.items():
            parameter.copy_(tensors[name])

    def steady(self) -> Callable[[Tensor], bool]:
        """Tells the tensors that another thread may read while micro-batches are computed."""
        workload = self._workload
        modules = [workload.model, workload.eval_model, *workload.state.values()]
        buffers = (
            b for module in modules if isinstance(module, nn.Module) for b in module.buffers()
        )
        changing = {b.untyped_storage().data_ptr() for b in buffers if b.layout == torch.strided}
        return lambda t: t.is_cpu and t.untyped_storage().data_ptr() not in changing

    def held_storages(self) -> set[int]:
        """The addresses of the tensors that the `state` objects save."""
        encoder = Encoder()
        for name, held in self._workload.state.items():
            encoder.encode(held.state_dict(), f"state.{name}")
        return {tensor.data_ptr() for tensor in encoder.tensors.values()}

    def _model(self) -> dict[str, Tensor]:
        return {name: self._masters.of(tensor).detach() for name, tensor in self._own().items()}

    def _own(self) -> dict[str, Tensor]:
        inventory = self._inventory
        own = {name: p for name, p in inventory.parameters.items() if name not in inventory.outside}
        return own | self._moving | inventory.buffers()

    def _outside(self) -> list[Tensor]:
        return list(self._inventory.outside.values())


def _check_names(part: str, own: Collection[str], saved: Collection[str]) -> None:
    if lacking := sorted({*own} - {*saved}):
        raise UsageError(f"the saved {part} has no {', '.join(lacking[:5])}")
    if extra := sorted({*saved} - {*own}):
        raise UsageError(f"the saved {part} has {', '.join(extra[:5])}, which the workload lacks")

"""Sorts a model's tensors by what training does with them."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from flockstep._errors import UsageError
from flockstep._optimizers import parameters_of
from flockstep._worker import codec, sources
from flockstep._worker.readings import Readings
from flockstep._workload import Workload

_SAMPLED = 256

Sample = dict[str, tuple[int, Tensor]]


@dataclass(frozen=True)
class Site:
    """Where a buffer is held. A module may bind another tensor there."""

    module: nn.Module
    attribute: str

    def get(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor


def saved_tensors(model: nn.Module, *, plain: bool = True) -> dict[str, Tensor]:
    """What `load_state_dict` wants, if `plain` of the model as it was before `torch.compile`."""
    return {
        name.replace("_orig_mod.", "") if plain else name: tensor
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided
    }


def place(tensor: Tensor) -> Hashable:
    """Equal for two tensors if they are the same values in memory."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Inventory:
    """The same in every worker. A tensor with several names is listed under the first."""

    def __init__(self, workload: Workload, edition: int) -> None:
        model, self._optimizer = workload.model, workload.optimizer
        self.saved = partial(saved_tensors, model, plain=edition > 1)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise UsageError("the model has lazy modules: run it on one batch before returning it")
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                raise UsageError(
                    f"{name or 'the model'} has max_norm, which changes its weights in the forward "
                    "pass of one worker only: renormalize them in after_step instead"
                )
        held = parameters_of(workload.optimizer)
        stepped = {id(parameter) for parameter in held if parameter.requires_grad}
        # A wrapper, such as activation checkpointing's, may have other names in its `state_dict`.
        saved = self.saved()
        names = {place(tensor): name for name, tensor in reversed(saved.items())}

        def saved_name(name: str, tensor: Tensor) -> str:
            known = name in saved or tensor.layout != torch.strided
            return name if known else names.get(place(tensor), name)

        named: dict[str, Tensor] = {saved_name(n, p): p for n, p in model.named_parameters()}
        if stepped and not stepped & set(map(id, named.values())):
            raise UsageError("the optimizer holds none of the model's parameters")
        own = set(map(id, named.values()))
        self.outside = {f"optimized.{i}": p for i, p in enumerate(held) if id(p) not in own}
        """What the optimizer holds beside the model's parameters, such as a loss's temperature."""
        named |= self.outside
        # A step's sum must have room from the start for what may be trained later.
        thawed = [
            parameter
            for part in workload.unfreezes or ()
            for parameter in (part.parameters() if isinstance(part, nn.Module) else [part])
        ]
        if edition > 1 and workload.unfreezes is None and sources.may_unfreeze(workload):
            thawed = list(named.values())
        later = {id(p) for p in thawed if p.is_floating_point()} - stepped
        self.may_thaw = bool(later)
        stepped |= later
        self.parameters = {name: p for name, p in named.items() if id(p) in stepped}
        self.frozen = {name: p for name, p in named.items() if id(p) not in stepped}
        self._all = named
        self.rivals = [
            (name, parameter)
            for name, other in workload.state.items()
            if isinstance(other, torch.optim.Optimizer)
            for group in other.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and id(parameter) not in stepped
        ]
        """The parameters of other optimizers, each with that one's name in `state`."""

        self.averaged: dict[str, Site] = {}
        """The float buffers, which follow the parameters in the layout."""
        self.exact: dict[str, Site] = {}
        """The buffers that have no mean: integers, and floats that start infinite."""
        for name, buffer in model.named_buffers():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            if attribute not in module._non_persistent_buffers_set:
                finite = buffer.is_floating_point() and bool(buffer.float().isfinite().all())
                (self.averaged if finite else self.exact)[saved_name(name, buffer)] = Site(
                    module, attribute
                )
        self.extras = {
            name: module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

        for name, tensor in (named | self.buffers()).items():
            if tensor.dtype not in codec.DTYPES or tensor.layout != torch.strided:
                raise UsageError(
                    f"the model's {name} is {tensor.dtype} in {tensor.layout}, which cannot be "
                    "stored; register a constant as a buffer with persistent=False"
                )
        floats = [*self.parameters.values(), *(site.get() for site in self.averaged.values())]
        self.shapes = [tensor.shape for tensor in floats]

    def buffers(self) -> dict[str, Tensor]:
        return {name: site.get() for name, site in (self.averaged | self.exact).items()}

    def frozen_digest(self) -> str | None:
        hasher = hashlib.sha256()
        for name, tensor in self.frozen.items():
            hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            hasher.update(codec.raw(tensor))
        return hasher.hexdigest() if self.frozen else None

    def writes(self) -> list[int]:
        """Each parameter's count of writes. It misses those through `.data`."""
        return [parameter._version for parameter in self._all.values()]

    def sample(self, *, only_frozen: bool = False) -> Sample:
        """Parameters' counts of writes, and values from all over each."""
        return {
            name: (p._version, p.detach().flatten()[:: p.numel() // _SAMPLED | 1].clone())
            for name, p in (self.frozen if only_frozen else self._all).items()
        }

    def check_writes(self, before: list[int]) -> None:
        if (now := self.writes()) != before:
            pairs = zip(self._all, before, now, strict=True)
            raise _written(next(name for name, old, new in pairs if old != new))

    def compare(self, sample: Sample, readings: Readings) -> Callable[[], None]:
        """A check that refuses any write since `sample`. It costs no wait of its own."""
        changed = _changed(sample, self.sample(), readings)

        def check() -> None:
            if names := changed():
                raise _written(names[0])

        return check

    def check_frozen(self, sample: Sample, saved: Callable[[], set[int]]) -> None:
        """Refuses a change to a frozen parameter, unless its storage is among the `saved`."""
        known = set(map(id, self.parameters.values()))
        for parameter in parameters_of(self._optimizer):
            if parameter.requires_grad and id(parameter) not in known:
                name = next(
                    (n for n, p in self.frozen.items() if p is parameter), "a new parameter"
                )
                raise UsageError(
                    f"after_step unfroze {name}, which a step has no room for: make it part of "
                    "the model from the start, and list it or its module in unfreezes="
                )
        changed = _changed(sample, self.sample(only_frozen=True), Readings())()
        addresses = saved() if changed else set()
        for name in changed:
            if self.frozen[name].data_ptr() not in addresses:
                raise UsageError(
                    f"after_step changed {name}, which is frozen and so is not saved: "
                    "list its module in state="
                )


def _changed(before: Sample, now: Sample, readings: Readings) -> Callable[[], list[str]]:
    def read(sample: Sample) -> dict[str, tuple[int, Callable[[], bytes]]]:
        return {name: (sample[name][0], readings.raw(sample[name][1])) for name in before}

    old, new = read(before), read(now)
    return lambda: [n for n in old if old[n][0] != new[n][0] or old[n][1]() != new[n][1]()]


def _written(name: str) -> UsageError:
    return UsageError(
        f"the forward pass writes to the parameter {name}, which it would do on some workers and "
        "not on others: move that line to after_step, or to the workload's function"
    )

"""Whether a workload's optimizer can be shared out. Small copies of it are stepped to find out."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flockstep._data.pipeline import own_randomness
from flockstep._errors import UsageError
from flockstep._optimizers import members, parameters_of
from flockstep._worker import codec, nested, sources
from flockstep._worker.inventory import Inventory
from flockstep._worker.optimizers import Hidden
from flockstep._workload import Workload

# Those of the gradients in each step, as a limit on the norm may act only on large ones.
_SCALES, _SIDE = (1, 1e-4, 1e4), 3


def check(workload: Workload, inventory: Inventory) -> None:
    def refuse(what: str) -> UsageError:
        return UsageError(f"--shard optimizer cannot be used with {what}")

    if inventory.may_thaw:
        raise refuse("parameters that are unfrozen during the run")
    if "grad" in sources.names_in_after_step(workload):
        raise refuse("an after_step that reads .grad, as the gradient is gone by then")
    for name, parameter in inventory.parameters.items():
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise refuse(f"{name}, which is {parameter.dtype}: weights travel as float32")
    for optimizer in members(workload.optimizer):
        name = type(optimizer).__name__
        if callable(getattr(optimizer, "eval", None)):
            raise refuse(f"{name}, which needs all of its state to evaluate")
        if any(vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")):
            raise refuse(f"a hook on the step of {name}, which would see one share: use after_step")
        try:
            is_separable = _is_separable(optimizer)
        except Exception as error:
            raise refuse(f"{name}, as a small copy of it fails: {error!r}") from error
        if not is_separable:
            raise refuse(f"{name}, in which one parameter's update depends on the others")


def _is_separable(optimizer: Optimizer) -> bool:
    """Whether workers that step some of its parameters, or none, end as one that steps all."""
    numbers = range(len(parameters_of(optimizer)))
    own, common = _stepped(optimizer, numbers)
    for held in (numbers[::2], numbers[1::2], numbers[:0]):
        part, rest = _stepped(optimizer, held)
        if rest != common or any(part[number] != own[number] for number in held):
            return False
    return True


def _stepped(original: Optimizer, held: range) -> tuple[list[str], str]:
    """What each parameter of a small copy then has, and all else that the copy has."""
    optimizer = _small_copy(original)
    parameters = parameters_of(optimizer)
    hidden, draw = Hidden(optimizer), torch.Generator().manual_seed(0)
    with own_randomness(0):
        for scale in _SCALES:
            for number, parameter in enumerate(parameters):
                gradient = scale * torch.randn(parameter.shape, generator=draw).to(parameter.device)
                parameter.grad = gradient if number in held else None
            optimizer.step()
    own = [codec.dumps((p, optimizer.state.get(p)), "its state") for p in parameters]
    rest = optimizer.state_dict() | {"state": hidden.state_dict()}
    return own, codec.dumps(rest, "its state")


def _small_copy(optimizer: Optimizer) -> Optimizer:
    def small(tensor: Tensor) -> Tensor:
        return tensor.detach()[(slice(_SIDE),) * tensor.dim()].to(torch.float32, copy=True)

    copied: Optimizer = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(optimizer): copied}
    for group in optimizer.param_groups:
        memo |= {id(p): nn.Parameter(small(p)) for p in group["params"]}
    for leaf in nested.leaves(list(optimizer.state.values())):
        if isinstance(leaf, Tensor) and leaf.dim():
            memo[id(leaf)] = small(leaf)
    # A schedule puts a `step` there, which is bound to the original.
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(copied).update(copy.deepcopy(own, memo))
    # A warm-up starts from 0, where nothing would move.
    for group in (group for group in copied.param_groups if group.get("lr") == 0):
        group["lr"] += 0.01
    return copied

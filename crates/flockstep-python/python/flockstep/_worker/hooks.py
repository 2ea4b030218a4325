"""The user's hooks on parameters, which see a step's gradient as they would in one large batch."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

Hook = Callable[[Tensor], Tensor | None]


class _Deferred:
    """Takes a hook's place in the backward pass, where its handle can still remove it."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, gradient: Tensor) -> Tensor | None:
        # A hook may be there to mend what is not finite, and no step is made of such a sum.
        if gradient.layout != torch.strided or (finite := gradient.isfinite()).all():
            return None
        mended = self.hook(gradient)
        return None if mended is None else gradient.where(finite, mended)


class StepHooks:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._tables = {p: table for p in parameters if (table := p._backward_hooks)}
        for table in self._tables.values():
            table.update({key: _Deferred(hook) for key, hook in table.items()})

    def __bool__(self) -> bool:
        return bool(self._tables)

    @torch.no_grad()
    def run(self, gradients: dict[Tensor, Tensor]) -> None:
        for parameter, table in self._tables.items():
            deferred = [hook.hook for hook in table.values() if isinstance(hook, _Deferred)]
            for hook in deferred if parameter in gradients else []:
                if (changed := hook(gradients[parameter])) is not None:
                    gradients[parameter].copy_(changed)

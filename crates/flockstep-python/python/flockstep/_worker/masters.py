"""`f32` copies of 16-bit parameters, in which small updates add up and are not rounded away.

Invariant: between requests, each parameter is its master, rounded. The masters are the state.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer


class Masters:
    def __init__(self, parameters: Iterable[Tensor], *, is_shared: bool) -> None:
        """Of shared ones, there are none until it is told which to `keep`."""
        self._narrow = {p for p in parameters if p.dtype in (torch.float16, torch.bfloat16)}
        self._kept, self._is_shared, self._is_told = self._narrow, is_shared, False
        self._of: dict[Tensor, Tensor] = {}
        if not is_shared:
            self.keep(self._narrow)

    def is_narrow(self, parameter: Tensor) -> bool:
        return parameter in self._narrow

    def keep(self, parameters: set[Tensor]) -> None:
        """The others' masters are with other workers."""
        self._kept, self._is_told = self._narrow & parameters, True
        self._of = {p: self.of(p).detach().to(p.device, torch.float32) for p in self._kept}

    def load(self, parameter: Tensor, saved: Tensor) -> None:
        """`saved` is its master, or else has its own type."""
        parameter.detach().copy_(saved)
        is_wider = parameter in self._kept and saved.dtype != parameter.dtype
        if is_wider and self._is_told:
            self._of[parameter] = self.of(parameter).detach().float().copy_(saved)
        elif is_wider and not torch.equal(saved.to(parameter.dtype).to(saved.dtype), saved):
            # It may not get the unit, so this waits on the host, and only if the weight lacks bits.
            self._of[parameter] = saved.to("cpu", copy=True)
        else:
            self._of.pop(parameter, None)

    def of(self, parameter: Tensor) -> Tensor:
        return self._of.get(parameter, parameter)

    def widen(self, optimizer: Optimizer) -> None:
        """For the state that an optimizer has made at its construction."""
        for parameter in self._narrow:
            for key, value in (state := optimizer.state.get(parameter, {})).items():
                if isinstance(value, Tensor) and value.dtype == parameter.dtype:
                    state[key] = value.float()

    def settle(self) -> None:
        """Moves them to their parameters' device. Of shared ones, only those that it keeps go."""
        if not self._is_shared:
            self.keep(self._narrow)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within it, each parameter is its master."""
        narrow = {parameter: parameter.data for parameter in self._of}
        for parameter, master in self._of.items():
            parameter.data = master
        try:
            yield
        finally:
            for parameter, data in narrow.items():
                self._of[parameter], parameter.grad = parameter.data, None
                parameter.data = data
            self.round()

    def round(self) -> None:
        for parameter, master in self._of.items():
            parameter.data.copy_(master)

    def follow(self) -> None:
        """Takes the values that something has written to the parameters."""
        for parameter, master in self._of.items():
            master.copy_(
                torch.where(master.to(parameter.dtype) == parameter.data, master, parameter.data)
            )

"""From a step's sums to what the optimizer is given, on the device.

Invariant: the result does not depend on where the sums come from. Some kernels round by their
operands' addresses and strides, so each sum is first given those of its parameter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flockstep._worker.device import Device


class Finiteness:
    """Watches `f32` tensors for a NaN or an infinity, without waiting for the device."""

    def __init__(self, device: Device) -> None:
        self.spoiled = torch.zeros(1, dtype=torch.float32, device=device.name)
        """Not 0 once there was one."""
        self._one = torch.ones_like(self.spoiled)

    def check(self, tensors: Sequence[Tensor], scale: Tensor | None = None) -> None:
        """The same pass over `tensors` multiplies them by `scale`."""
        if tensors:
            factor = self._one if scale is None else scale
            torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), self.spoiled, factor)


def like(parameter: Tensor, total: Tensor, device: Device) -> Tensor:
    """`total` on the device, aligned, and with the strides of `parameter`."""
    placed = total.device == parameter.device and total.data_ptr() % device.alignment == 0
    if placed and total.stride() == parameter.stride():
        return total
    return torch.empty_like(parameter, dtype=torch.float32).copy_(total, non_blocking=True)


def norm(gradients: Sequence[Tensor], device: Device) -> Tensor:
    """The L2 norm in `f64`, from partial ones whose order depends on the layout alone."""
    flat = [gradient.as_strided([gradient.numel()], [1]) for gradient in gradients]
    pieces = [piece for whole in flat for piece in whole.split(device.piece)]
    if torch.__version__ >= "2.4":
        partial = list(torch._foreach_norm(pieces, 2, dtype=torch.float64))
    else:
        partial = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]
    return torch.stack(partial).square().sum().sqrt()


def divide(
    gradients: Sequence[Tensor],
    buffers: Sequence[Tensor],
    device: Device,
    weight: float,
    clip_norm: float | None,
) -> float | None:
    """Makes clipped means of the `gradients`, and gives their norm before clipping.

    It gives `None` if they or the `buffers` are not finite.
    """
    scale = torch.full([1], 1 / weight, dtype=torch.float32, device=device.name)
    if not gradients:
        length = torch.zeros_like(scale[0])
    elif clip_norm is None:
        # It is only shown, so it need not be widened.
        length = torch.stack(torch._foreach_norm(list(gradients))).double().norm() / weight
    else:
        length = norm(gradients, device) / weight
        # `clip_grad_norm_` has the same small term.
        clip = (clip_norm / (length + 1e-6)).clamp(max=1)
        scale = (clip / weight).to(torch.float32).reshape(1)
    finiteness = Finiteness(device)
    finiteness.check(gradients, scale)
    finiteness.check(buffers)
    spoiled, found = torch.stack([finiteness.spoiled[0].to(length.dtype), length]).tolist()
    return None if spoiled else float(found)

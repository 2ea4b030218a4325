"""`--precision bf16-weights`: the model's matrices are held in `bfloat16`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def narrow(model: nn.Module) -> list[Tensor]:
    """Rounds them, and says which. Norms, biases and views of one memory keep their type."""
    users = Counter(p.untyped_storage().data_ptr() for p in model.parameters())
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    kept = {parameter for module in norms for parameter in module.parameters(recurse=False)}
    kept |= {p for p in model.parameters() if users[p.untyped_storage().data_ptr()] > 1}
    matrices: list[Tensor] = [
        p for p in model.parameters() if p.dtype == torch.float32 and p.dim() > 1 and p not in kept
    ]
    for matrix in matrices:
        matrix.data = matrix.data.bfloat16()
    return matrices


@contextmanager
def widened(matrices: Sequence[Tensor]) -> Iterator[None]:
    """Within it they are `f32` again, as a moving average that was copied from them expects."""
    held = [matrix.data for matrix in matrices]
    for matrix in matrices:
        matrix.data = matrix.data.float()
    try:
        yield
    finally:
        for matrix, data in zip(matrices, held, strict=True):
            matrix.data = data.copy_(matrix.data)

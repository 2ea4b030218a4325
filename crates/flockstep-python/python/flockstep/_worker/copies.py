"""The copies of the model that a workload's function has made, such as a moving average.

`--init` replaces the weights after that function has returned, so these must follow.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from flockstep._worker.codec import Encoder
from flockstep._worker.inventory import saved_tensors
from flockstep._workload import Workload


def find(workload: Workload) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of a copy, with the model's that it equals."""
    own = saved_tensors(workload.model)
    trained = [parameter for parameter in workload.model.parameters() if parameter.requires_grad]
    pairs = []
    for holder in [*workload.state.values(), *filter(None, [workload.eval_model])]:
        encoder = Encoder()
        encoder.encode(holder.state_dict(), "")
        pairs += _by_name(encoder.tensors, own) or _by_order(encoder.tensors, trained)
    return [(copy, original) for copy, original in pairs if copy.data_ptr() != original.data_ptr()]


def _by_name(held: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    pairs = []
    for path, tensor in held.items():
        parts = [part for part in path.split(".") if part != "_orig_mod"]
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        if (name := next((name for name in endings if name in own), None)) is not None:
            pairs.append((tensor, own[name]))
    # Another model of the same kind has the same names, and even some of the same zeros and ones.
    return pairs if all(_equal(*pair) for pair in pairs) else []


def _by_order(
    held: Mapping[str, Tensor], trained: list[torch.nn.Parameter]
) -> list[tuple[Tensor, Tensor]]:
    rest, pairs = iter(held.values()), list[tuple[Tensor, Tensor]]()
    for parameter in trained:
        if (copy := next((tensor for tensor in rest if _equal(tensor, parameter)), None)) is None:
            return []
        pairs.append((copy, parameter))
    return pairs


def _equal(copy: Tensor, original: Tensor) -> bool:
    # The model may have been rounded since the copy was made.
    narrower = min(copy.dtype, original.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(copy.to(narrower), original.detach().to(copy.device, narrower))

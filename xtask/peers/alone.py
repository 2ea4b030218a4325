"""Counts what a lone worker moves and waits for, and prints it as one JSON object.

    alone.py FLOCKSTEP

It is also the workload, which has all that a step may want to read: a count that is a tensor, a
metric, buffers of both kinds, and clipping.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import train

if TYPE_CHECKING:
    import flockstep

MICRO_BATCHES, STEPS = 8, 20
FLAGS = f"--micro-batches {MICRO_BATCHES} --micro-batch-size 8 --check-every 1000000"
# What makes the host wait for a GPU.
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}


def workload(_: "flockstep.Config") -> "flockstep.Workload":
    import torch
    from torch import Tensor, nn
    from torch.overrides import TorchFunctionMode

    import flockstep

    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            self.count += func.__name__ in READS
            return func(*args, **kwargs or {})

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> flockstep.Loss:
        logits, labels = model(batch[0]), batch[1]
        mean, right = nn.functional.cross_entropy(logits, labels), logits.argmax(1) == labels
        metrics = {"accuracy": right.float().mean()}
        return flockstep.Loss(mean=mean, count=(labels >= 0).sum(), metrics=metrics)

    def after_step(_: nn.Module, step: int) -> None:
        with Path("reads").open("a") as counts:
            print(reads.count, file=counts)
        reads.count = 0

    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 10))
    reads = Reads()
    contextlib.ExitStack().enter_context(reads)
    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        train=torch.utils.data.TensorDataset(torch.randn(4096, 64), torch.randint(10, (4096,))),
        loss=loss,
        clip_norm=0.1,
        after_step=after_step,
    )


def watch(binary: str, flags: str) -> tuple[float, int]:
    """The bytes that a lone worker exports in a step, and the most reads of a later step."""
    with train.launch(
        train.flockstep(binary, 1, "alone.py", f"{FLAGS} {flags}"), peer=False
    ) as job:
        job.warm_steps()
        reads = (job.folder / "reads").read_text().split("\n")[1:-1]
        return job.exported_bytes(), max(map(int, reads))


def digest(binary: str, workers: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = train.flockstep(binary, workers, "alone.py", f"{FLAGS} --steps {STEPS}")
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return str(json.loads((Path(folder) / "summary.json").read_text())["digest"])


def main(binary: str) -> None:
    (exported, reads), (through_host, _) = watch(binary, ""), watch(binary, "--exchange host")
    digests = [digest(binary, workers) for workers in (1, 3)]
    figures = {"exported": exported, "through_host": through_host, "reads": reads}
    print(json.dumps(figures | {"digests": digests}))


if __name__ == "__main__":
    main(sys.argv[1])

"""Measures two workers' peak PSS at two sizes of one model, and prints one JSON object.

    memory.py FLOCKSTEP

It has the bytes that each further parameter costs a worker, under `ours` and `ddp`.
"""

import json
import sys

import train

WORKERS, EACH = 2, 4
MODELS = ("layers-512", "layers-1024")


def peak(side: str, model: str) -> tuple[float, int]:
    """A worker's peak PSS, and the model's parameters."""
    more = [] if side == "ddp" else ["--accumulate", str(EACH)]
    with train.launch(
        [*train.command(side, model, WORKERS, EACH), *more], peer=side == "ddp"
    ) as job:
        job.steps(train.WARM_UP_STEPS, 0, 0)
        return max(job.peak_pss(WORKERS) for _ in range(3)), job.gradient_bytes() // 4


def slope(side: str) -> float:
    (small, few), (large, many) = (peak(side, model) for model in MODELS)
    return (large - small) / (many - few)


if __name__ == "__main__":
    print(json.dumps({"ours": slope(sys.argv[1]), "ddp": slope("ddp")}))

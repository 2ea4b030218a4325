"""Lightning's `Trainer`, on Flockstep's workers. Every other name is `lightning`'s own."""

from typing import Any

import lightning

from flockstep.lightning._trainer import Trainer

__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(lightning if hasattr(lightning, name) else lightning.pytorch, name)

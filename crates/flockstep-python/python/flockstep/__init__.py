"""Train a PyTorch model on many devices that come, go, stall and die.

Write a function that takes a `Config` and returns a `Workload`, and start it with
`flockstep run --python FILE:FUNCTION`, or give a `Workload` to `fit`.
"""

from flockstep import data
from flockstep._config import Config, Run
from flockstep._context import Context, Update, context, log
from flockstep._errors import RunError, UsageError
from flockstep._fit import Fitted, History, fit
from flockstep._hot import Hot
from flockstep._loss import Contrastive, Loss, Turns
from flockstep._optimizers import Optimizers
from flockstep._workload import Workload

__all__ = [
    "Config",
    "Context",
    "Contrastive",
    "Fitted",
    "History",
    "Hot",
    "Loss",
    "Optimizers",
    "Run",
    "RunError",
    "Turns",
    "Update",
    "UsageError",
    "Workload",
    "context",
    "data",
    "fit",
    "log",
]

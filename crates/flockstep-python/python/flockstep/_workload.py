"""What a user hands to Flockstep."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from flockstep._errors import UsageError
from flockstep._loss import LossFunction, Turns
from flockstep._optimizers import members

_FUNCTIONS = ["collate", "eval_loss", "eval_collate", "metrics", "export", "on_event"]
_FUNCTIONS += ["after_step", "after_evaluation", "should_stop"]


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state_dict: Any, /) -> object: ...


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Workload:
    """A model with its optimizer, data and loss."""

    model: nn.Module
    """If it arrives in evaluation mode it is put in training mode, but for its frozen parts."""
    optimizer: Optimizer
    """Any that steps without a closure, or `Optimizers`. Parameters outside it are frozen."""
    train: Any
    """A dataset, a stream, a `DataLoader`, or anything from `flockstep.data`."""
    loss: LossFunction
    """`(model, batch)` to a mean over the samples, or to a `Loss`. It must keep no state.

    `Contrastive` and `Turns` are such functions too."""
    lr_scheduler: LRScheduler | Sequence[LRScheduler] | Callable[[int], float] | None = None
    """A scheduler, a list of them, or a function from completed steps to a multiplier."""
    lr_metric: str = "loss"
    """The metric of evaluation that a `ReduceLROnPlateau` follows."""
    lr_interval: Literal["step", "epoch"] = "step"
    """What the schedule counts."""
    validation: Any = None
    """A dataset, or a dict of named ones with the main one first."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of samples. By default it is torch's `default_collate`."""
    shuffle: bool = True
    """Whether each epoch visits the samples in a new order."""
    drop_last: bool = False
    """Leaves out an epoch's last step if it would be short."""
    clip_norm: float | None = None
    """The limit on the L2 norm of a step's mean gradient."""
    eval_loss: LossFunction | None = None
    """Takes the place of `loss` in evaluation."""
    eval_collate: Callable[[list[Any]], Any] | None = None
    """Takes the place of `collate` in evaluation."""
    eval_model: nn.Module | None = None
    """Takes the place of `model` in evaluation."""
    metrics: Callable[[Any], Mapping[str, Any]] | None = None
    """From the `predictions` of a whole validation set to metrics that are not means."""
    state: Mapping[str, Stateful] = field(default_factory=dict)
    """Further objects to checkpoint, heal and digest, such as a model's moving average."""
    after_step: Callable[[Any, int], object] | None = None
    """`(model, step)`, run on every replica after each update."""
    after_evaluation: Callable[[Any, Mapping[str, float]], object] | None = None
    """`(model, metrics)`, run on every replica before the update that follows an evaluation."""
    should_stop: Callable[[], bool | str | None] | None = None
    """Asked after each update. It may give a reason, and must go by the state alone."""
    unfreezes: Collection[nn.Module | Tensor] | None = None
    """What `after_step` may unfreeze. By default all, if it has a line that could."""
    buffers: Mapping[str, str] = field(default_factory=dict)
    """How a step combines a buffer's values, by name or pattern: mean, sum, max, min or first."""
    export: Callable[[Any, Path], object] | None = None
    """`(model, folder)`, run in one process at the end. The folder is the run's `export`."""
    on_event: Callable[[dict[str, Any]], object] | None = None
    """Gets each line of `events.jsonl`, in one process that does not train."""

    def __post_init__(self) -> None:
        def expect(name: str, fits: bool, expected: str) -> None:
            if not fits:
                found = type(getattr(self, name)).__name__
                raise UsageError(f"Workload's {name}= must be {expected}, but is a {found}")

        optimizers = "a torch.optim.Optimizer or flockstep.Optimizers(...)"
        expect("model", isinstance(self.model, nn.Module), "a torch.nn.Module")
        expect("eval_model", isinstance(self.eval_model, nn.Module | None), "a torch.nn.Module")
        expect("optimizer", isinstance(self.optimizer, Optimizer), optimizers)
        expect("loss", callable(self.loss), "a function of (model, batch)")
        expect("clip_norm", isinstance(self.clip_norm, int | float | None), "a number")
        expect("state", isinstance(self.state, Mapping), "a dict of objects with state_dict")
        expect("buffers", isinstance(self.buffers, Mapping), "a dict of rules by name")
        expect("unfreezes", isinstance(self.unfreezes, list | tuple | None), "a list")
        if self.lr_interval not in ("step", "epoch"):
            raise UsageError(f'lr_interval= must be "step" or "epoch", not {self.lr_interval!r}')
        for name in _FUNCTIONS:
            expect(name, getattr(self, name) is None or callable(getattr(self, name)), "a function")
        turns = self.loss.turns if isinstance(self.loss, Turns) else ()
        if any(one not in members(self.optimizer) for own, _ in turns for one in members(own)):
            raise UsageError("give optimizer=flockstep.Optimizers(...) all that take Turns")
        for name, held in self.state.items():
            if not (hasattr(held, "state_dict") and hasattr(held, "load_state_dict")):
                raise UsageError(f"state[{name!r}] needs state_dict and load_state_dict methods")
        if isinstance(self.model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise UsageError(f"pass the plain model, without its {type(self.model).__name__}")

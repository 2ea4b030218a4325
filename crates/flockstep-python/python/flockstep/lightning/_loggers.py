"""Loggers stay in the caller. On a worker, each has a stand-in that sends its calls there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from flockstep._adapters.baton import Baton

_FACTS = ["name", "version", "save_dir", "log_dir", "root_dir", "group_separator"]
_FACTS += ["run_id", "experiment_id"]


@dataclass(frozen=True)
class Description:
    kind: type
    facts: dict[str, Any]

    @classmethod
    def of(cls, logger: Any) -> "Description":
        return cls(type(logger), {name: getattr(logger, name, None) for name in _FACTS})


class _Call:
    """A method of a logger or of its `experiment`, by its path."""

    def __init__(self, send: Callable[..., None], path: tuple[str, ...]) -> None:
        self._send, self._path = send, path

    def __getattr__(self, name: str) -> "_Call":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Call(self._send, (*self._path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._send(self._path, args, kwargs)


class StandIn(_Call):
    def __init__(self, description: Description, number: int, baton: Baton) -> None:
        super().__init__(partial(baton.send, "self.logger", number), ())
        self._kind = description.kind
        vars(self).update(description.facts)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code often asks which logger it has."""
        return self._kind

    def save(self) -> None:
        """The caller saves after each call."""

    def after_save_checkpoint(self, _: object) -> None:
        self._send(("after_save_checkpoint",), (), {})


def deliver(message: Sequence[Any], loggers: Sequence[Any], checkpoints: Sequence[Any]) -> None:
    number, path, args, kwargs = message
    method = reduce(getattr, path, loggers[number])
    if path == ("after_save_checkpoint",):
        for callback in checkpoints:
            method(callback)
    else:
        method(*args, **kwargs)
        loggers[number].save()

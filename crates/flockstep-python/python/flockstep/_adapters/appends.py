"""What a loss appends to the lists of its trainer or its module.

Any worker may compute a micro-batch, and may compute it twice. So the items are taken off again at
once and go in the micro-batch's notes. After the step, every replica appends those of all of them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flockstep._errors import UsageError
from flockstep._worker import nested

Path = tuple[Any, ...]
"""An attribute, and perhaps a key in it."""


class Appends:
    def __init__(self, owner: object, loss: str, read_later: Collection[str]) -> None:
        """`read_later` has the names that the code between two steps uses."""
        self._own, self._loss, self._read_later = vars(owner), loss, read_later

    @contextmanager
    def undone(self, notes: list[tuple[Path, list[Any]]]) -> Iterator[None]:
        """Adds to `notes` what was appended within it."""
        before = {path: (value, _mark(value)) for path, value in self._values()}
        changed = []
        try:
            yield
        finally:
            for path, value in list(self._values()):
                is_new = path not in before and len(path) == 2 and isinstance(value, list)
                was, mark = (value, 0) if is_new else before.get(path, (None, None))
                if value is was and isinstance(value, list) and len(value) > mark:
                    notes.append((path, value[mark:]))
                    del value[mark:]
                elif value is not was or _mark(value) != mark:
                    changed.append(path[0])
                if is_new:
                    del self._own[path[0]][path[1]]
        for name in (name for name in changed if name in self._read_later):
            raise UsageError(
                f"{self._loss} changes self.{name}, which is read between steps, so each worker "
                "would have a value of its own. Append to a list in its place"
            )

    def play_back(self, notes: Sequence[tuple[Path, list[Any]]], device: torch.device) -> None:
        for (name, *key), items in notes:
            own = self._own[name].setdefault(key[0], []) if key else self._own[name]
            own.extend(moved(items, device))

    def _values(self) -> Iterator[tuple[Path, Any]]:
        for name, value in self._own.items():
            yield (name,), value
            if type(value) in (dict, defaultdict):
                yield from (((name, key), item) for key, item in value.items())


def moved(value: Any, device: torch.device) -> Any:
    return nested.transform(value, lambda x: x.to(device) if isinstance(x, Tensor) else x)


def _mark(value: Any) -> Any:
    """What shows a change in place."""
    if isinstance(value, Tensor):
        return None if value.is_inference() else value._version
    return len(value) if isinstance(value, list) else None

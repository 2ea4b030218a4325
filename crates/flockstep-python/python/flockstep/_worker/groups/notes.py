"""The store in which a group's members find each other. It has no port: the scheduler relays it."""

import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from flockstep._worker.groups.sums import POLL_SECONDS


class Notes(dist.Store):
    def __init__(self, publish: Callable[[str, bytes], None], check: Callable[[], None]) -> None:
        """`check` raises once a wait is no longer worth it."""
        super().__init__()
        self._publish, self._check = publish, check
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def take(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        self._publish(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], *_: Any) -> None:
        with self._changed:
            while not self.check(keys):
                self._check()
                self._changed.wait(POLL_SECONDS)

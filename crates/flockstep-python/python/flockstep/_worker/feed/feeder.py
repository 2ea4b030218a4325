"""Puts batches on the device, one ahead of the micro-batch that needs it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flockstep._worker import nested
from flockstep._worker.device import Device
from flockstep._worker.feed.loader import Loader
from flockstep._worker.feed.source import Loaded, Order
from flockstep._worker.measure import ignored_labels


@dataclass(frozen=True)
class Fed:
    """A batch on its way to the device, with what was seen of it on the host."""

    batch: Any
    samples: int
    has_ignored: Tensor | None
    note: Any

    @classmethod
    def of(cls, loaded: Loaded, device: Device) -> "Fed":
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return device.upload(leaf)
            # Such as a batch of graphs.
            return leaf.to(device.name) if hasattr(leaf, "to") else leaf

        batch, samples, note = loaded
        moved = batch if device.is_host else nested.transform(batch, move)
        return cls(moved, samples, ignored_labels(batch), note)


class Feeder:
    def __init__(self, loader: Loader, device: Device) -> None:
        self._loader, self._device = loader, device
        self._ahead: dict[Order, Fed] = {}

    def has(self, order: Order) -> bool:
        return order in self._ahead

    def get(self, order: Order, guesses: list[Order]) -> Fed:
        """The batch of `order`. The `guesses` are those that are likely to follow."""
        batch, ahead, self._ahead = self._loader.get(order, guesses), self._ahead, {}
        return ahead.get(order) or Fed.of(batch, self._device)

    def run_ahead(self) -> None:
        """Loads and sends the next guess. If that fails, `get` will fail in its turn."""
        if not self._ahead and (loaded := self._loader.load_ahead()) is not None:
            with suppress(Exception):
                self._ahead[loaded[0]] = Fed.of(loaded[1], self._device)

"""Puts batches on the device, one ahead of the micro-batch that needs it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flockstep._worker import nested
from flockstep._worker.device import Device
from flockstep._worker.loader import Loader
from flockstep._worker.measure import ignored_labels
from flockstep._worker.source import Order, Source


@dataclass(frozen=True)
class Fed:
    """A batch on its way to the device, with what was seen of it on the host."""

    batch: Any
    samples: int
    has_ignored: Tensor | None

    @classmethod
    def of(cls, source: Source, order: Order, batch: Any, device: Device) -> "Fed":
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return device.upload(leaf)
            # Such as a batch of graphs.
            return leaf.to(device.name) if hasattr(leaf, "to") else leaf

        moved = batch if device.is_host else nested.transform(batch, move)
        return cls(moved, source.count(order, batch), ignored_labels(batch))


class Feeder:
    def __init__(self, loader: Loader, source: Source, device: Device) -> None:
        self._loader, self._source, self._device = loader, source, device
        self._ahead: dict[Order, Fed] = {}

    def has(self, order: Order) -> bool:
        return order in self._ahead

    def get(self, order: Order, guesses: list[Order]) -> Fed:
        """The batch of `order`. The `guesses` are those that are likely to follow."""
        batch, ahead, self._ahead = self._loader.get(order, guesses), self._ahead, {}
        return ahead.get(order) or Fed.of(self._source, order, batch, self._device)

    def run_ahead(self) -> None:
        """Loads and sends the next guess. If that fails, `get` will fail in its turn."""
        if not self._ahead and (loaded := self._loader.load_ahead()) is not None:
            with suppress(Exception):
                self._ahead[loaded[0]] = Fed.of(self._source, *loaded, self._device)

"""Training data that is read in order, from the `positions` that the run has committed."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from flockstep._data.client import DataError
from flockstep._data.flows import Flow, Lane, Mixed
from flockstep._errors import UsageError
from flockstep._worker import codec, identity
from flockstep._worker.backend import seed_host
from flockstep._worker.feed.positions import START, Anchor, Positions, Reached, Read, Shape
from flockstep._worker.feed.source import Collate, Collated, Loaded, Order, Setting, loading

_MOST_LANES = 32
# No guess is for a later step than this.
_STEPS_AHEAD = 9
# A reader that is further behind seeks, and does not read on.
_NEAR = 4096


@dataclass(frozen=True)
class _Block:
    anchor: Anchor
    samples: list[Any]


class _Reader:
    """Holds a lane's blocks from the committed one to the last that was asked for."""

    def __init__(self, flow: Flow, lane: Lane, anchor: Anchor) -> None:
        self.first = self.end = anchor[0]
        mark, expected = codec.loads(anchor[1]) if anchor[1] else (None, None)
        self._expected: str | None = expected
        self._blocks, self._held = flow._blocks(lane, mark), deque[_Block]()

    def read(self, read: Read, committed: int) -> tuple[list[Any], Reached]:
        end = read.start + read.size
        # One sample more shows whether the lane ends here.
        while self.end <= end and self._more():
            pass
        while len(self._held) > 1 and self._held[1].anchor[0] <= committed:
            self._held.popleft()
            self.first = self._held[0].anchor[0]
        samples, anchor = [], START
        for block in (block for block in self._held if block.anchor[0] <= end):
            first = block.anchor[0]
            samples += block.samples[max(read.start - first, 0) : end - first]
            anchor = block.anchor if first > committed else START
        return samples, Reached(read.source, read.lane, min(end, self.end), self.end <= end, anchor)

    def _more(self) -> bool:
        samples, mark = next((block for block in self._blocks if block[0]), ([], None))
        check = identity.of_samples(samples)
        expected, self._expected = self._expected, None
        if expected not in (None, check):
            raise DataError(
                f"the stream has other samples at sample {self.end} of a lane than it had before: "
                "it has changed, or its state_dict does not hold all of its state"
            )
        if samples:
            self._held.append(_Block((self.end, codec.dumps((mark, check), "mark")), samples))
            self.end += len(samples)
        return bool(samples)


class Streamed(Collated):
    length = None

    def __init__(self, data: Mixed, collate: Collate, size: int, setting: Setting) -> None:
        super().__init__(collate)
        if not setting.is_synchronous:
            raise UsageError("a stream needs --mode sync, in which all replicas know its position")
        self._flows, self._setting = data.sources, setting
        most = min(setting.micro_batches, _MOST_LANES)
        lanes = [flow._lanes(most) for flow in self._flows]
        shape = Shape(lanes, data.weights, setting.micro_batches, size)
        self.has_lanes = max(lanes) > 1
        self._committed = self._latest = Positions.first(shape)
        """The latest include the steps since then that made no update."""
        self._readers: dict[tuple[int, int], tuple[int, _Reader]] = {}

    def identity(self, edition: int) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        with loading(Order(1, 0, 0, ())):
            parts = [flow._identity() for flow in self._flows]
        if len(parts) > 1:
            text = repr((parts, list(map(float, self._committed.shape.weights))))
            parts = [f"{len(parts)} sources ({hashlib.sha256(text.encode()).hexdigest()[:16]})"]
        return parts[0] + ("" if self._setting.shuffle else " in order")

    def placed(self, order: Order, *, is_due: bool = False) -> Order:
        positions = self._before(order.step) if is_due else self._latest
        step = min(max(order.step, positions.step + 1), positions.step + _STEPS_AHEAD)
        found = positions.reads(step, order.index)
        reads, anchors = tuple(read for read, _ in found), tuple(anchor for _, anchor in found)
        return replace(order, reads=reads, anchors=anchors)

    def commit(self, step: int, notes: Sequence[Any]) -> None:
        reached = (Reached(*one) for note in notes for one in note)
        self._committed = self._latest = self._before(step).after(reached)

    def state_dict(self) -> Any:
        return self._identity, self._committed.stored()

    def load_state_dict(self, state: Any, step: int) -> None:
        first = Positions.first(self._committed.shape, step)
        is_own = state and state[0] == self._identity
        self._committed = self._latest = first.restored(state[1]) if is_own else first

    def load(self, order: Order) -> Loaded:
        samples, reached = self._read(order)
        with loading(order):
            return self._collated(samples)._replace(note=list(map(tuple, reached)))

    def _samples(self, order: Order) -> list[Any]:
        samples, _ = self._read(order)
        # Whether a block was read just now depends on the cluster.
        seed_host(order.seed)
        return samples

    def _before(self, step: int) -> Positions:
        """No notes come of a step that is skipped, so each replica reads it for itself."""
        if self._latest.step >= step:
            self._latest = self._committed
        while (skipped := self._latest.step + 1) < step:
            indices = range(self._latest.shape.micro_batches)
            orders = (self.placed(Order(skipped, 0, 0, (), index)) for index in indices)
            self._latest = self._latest.after([one for o in orders for one in self._read(o)[1]])
        return self._latest

    def _read(self, order: Order) -> tuple[list[Any], list[Reached]]:
        samples, reached = [], []
        for read, anchor in zip(map(Read._make, order.reads), order.anchors, strict=True):
            # A reader that fails is not put back.
            turn, reader = self._readers.pop((read.source, read.lane), (None, None))
            if not (
                reader and turn == read.turn and reader.first <= anchor[0] <= reader.end + _NEAR
            ):
                seed = Lane(self._setting.seed).key("source", read.source)
                lane = Lane(seed, self._setting.shuffle, read.turn, read.lane, read.lanes)
                reader = _Reader(self._flows[read.source], lane, anchor)
            with loading(None):
                own, end = reader.read(read, anchor[0])
            self._readers[read.source, read.lane] = read.turn, reader
            samples += own
            reached.append(end)
        return samples, reached

"""How far a run has read its streams, and so what each micro-batch of the next step reads.

The positions are part of the state. Each micro-batch notes where its reading ended, and every
replica takes those notes up with the step's update. So a sample is committed once, any worker can
go on from any lane, and a checkpoint resumes without reading what came before.

A step's micro-batches are spread over the lanes that have not ended. One may be short where its
lane ends. When all have, the source starts its next pass.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from flockstep._errors import UsageError

Anchor = tuple[int, str]
"""The samples of a lane that lie before one of its blocks, and how to find that block."""
START: Anchor = (0, "")


class Read(NamedTuple):
    source: int
    turn: int
    lane: int
    lanes: int
    start: int
    size: int


class Reached(NamedTuple):
    source: int
    lane: int
    end: int
    has_ended: bool
    anchor: Anchor


@dataclass(frozen=True)
class _Pass:
    turn: int
    lanes: int
    live: dict[int, tuple[int, Anchor]]
    """For each lane that has not ended, its samples that are committed."""
    has_samples: bool = False

    @classmethod
    def new(cls, turn: int, lanes: int) -> "_Pass":
        return cls(turn, lanes, dict.fromkeys(range(lanes), (0, START)))


@dataclass(frozen=True)
class Shape:
    lanes: Sequence[int]
    """Those that each source is split into."""
    weights: Sequence[float]
    micro_batches: int
    batch_size: int

    def taken(self, source: int, step: int, index: int) -> int:
        """The samples that `source` is asked for before that micro-batch."""
        left = ((step - 1) * self.micro_batches + index) * self.batch_size
        weights = list(map(Fraction, self.weights))
        for number, weight in enumerate(weights[: source + 1]):
            own = math.floor(left * weight / sum(weights[number:]))
            left -= own
        return own


@dataclass(frozen=True)
class Positions:
    shape: Shape
    step: int
    """The last one that they include."""
    passes: tuple[_Pass, ...]

    @classmethod
    def first(cls, shape: Shape, step: int = 0) -> "Positions":
        return cls(shape, step, tuple(_Pass.new(0, lanes) for lanes in shape.lanes))

    def reads(self, step: int, index: int) -> list[tuple[Read, Anchor]]:
        """Those of a micro-batch. Beyond the next step, they hold if no lane ends meanwhile."""
        found, shape = [], self.shape
        for source, own in enumerate(self.passes):
            live = sorted(own.live)
            seat = index * len(live) // shape.micro_batches
            first, end = (-(-n * shape.micro_batches // len(live)) for n in (seat, seat + 1))
            start, anchor = own.live[live[seat]]
            for earlier in range(self.step + 1, step):
                start += shape.taken(source, earlier, end) - shape.taken(source, earlier, first)
            base, low, high = (shape.taken(source, step, n) for n in (first, index, index + 1))
            if high > low:
                read = Read(source, own.turn, live[seat], own.lanes, start + low - base, high - low)
                found.append((read, anchor))
        return found

    def after(self, reached: Iterable[Reached]) -> "Positions":
        """After the next step, whose micro-batches have `reached` so far."""
        passes = [replace(own, live=dict(own.live)) for own in self.passes]
        for source, lane, end, has_ended, anchor in reached:
            live = passes[source].live
            if end > 0:
                passes[source] = replace(passes[source], has_samples=True)
            if has_ended:
                live.pop(lane, None)
            elif lane in live:
                live[lane] = max(live[lane][0], end), max(live[lane][1], anchor)
        for source, own in enumerate(passes):
            if not own.live:
                if not own.has_samples:
                    raise UsageError(f"source {source} of the training data has no samples")
                if len(passes) > 1 and not self.passes[source].has_samples:
                    raise UsageError(
                        f"source {source} of Mixed has no more samples than its weight asks of one "
                        "step: lower its weight, or repeat its samples"
                    )
                passes[source] = _Pass.new(own.turn + 1, self.shape.lanes[source])
        return Positions(self.shape, self.step + 1, tuple(passes))

    def stored(self) -> Any:
        return self.step, [(p.turn, p.lanes, p.live, p.has_samples) for p in self.passes]

    def restored(self, stored: Any) -> "Positions":
        return Positions(self.shape, stored[0], tuple(_Pass(*one) for one in stored[1]))

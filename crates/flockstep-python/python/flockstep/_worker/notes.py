"""The text that travels with a step's sums: on the buffers, the losses and a stream's position."""

from collections.abc import Iterable
from typing import Any

from flockstep._errors import UsageError
from flockstep._worker import codec

_OF_A_LOSS, _OF_THE_SOURCE = "#", "@"
# Every note goes to every replica, in one message of at most 16 MiB.
_MOST_IN_A_STEP = 8 << 20


def write(of_losses: Iterable[Any], of_source: Iterable[Any], micro_batches: int) -> str:
    kinds = {_OF_A_LOSS: of_losses, _OF_THE_SOURCE: of_source}
    lines = [mark + codec.dumps(n, "notes") for mark in kinds for n in kinds[mark] if n is not None]
    if (size := max(map(len, lines), default=0)) > _MOST_IN_A_STEP // micro_batches:
        raise UsageError(
            f"a micro-batch's notes take {size >> 10} KiB, and those of a step may take "
            f"{_MOST_IN_A_STEP >> 10} KiB"
        )
    return "".join(lines)


def read(text: str) -> tuple[list[str], list[Any], list[Any]]:
    """The lines on the buffers, the losses' notes, and the source's."""
    lines, marks = text.splitlines(), (_OF_A_LOSS, _OF_THE_SOURCE)
    own, source = ([codec.loads(x[1:]) for x in lines if x.startswith(mark)] for mark in marks)
    return [line for line in lines if not line.startswith(marks)], own, source

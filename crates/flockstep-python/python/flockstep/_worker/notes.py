"""The text that travels with a step's sums: lines on the buffers, and the losses' own notes."""

from collections.abc import Iterable
from typing import Any

from flockstep._errors import UsageError
from flockstep._worker import codec

_MARK = "#"
# Every note goes to every replica, in one message of at most 16 MiB.
_MOST_IN_A_STEP = 8 << 20


def write(notes: Iterable[Any], micro_batches: int) -> str:
    lines = [_MARK + codec.dumps(note, "notes") for note in notes if note is not None]
    if (size := max(map(len, lines), default=0)) > _MOST_IN_A_STEP // micro_batches:
        raise UsageError(
            f"a micro-batch's notes take {size >> 10} KiB, and those of a step may take "
            f"{_MOST_IN_A_STEP >> 10} KiB"
        )
    return "".join(lines)


def read(text: str) -> tuple[list[str], list[Any]]:
    """The lines on the buffers, and the losses' notes."""
    lines = text.splitlines()
    own = [codec.loads(line[1:]) for line in lines if line.startswith(_MARK)]
    return [line for line in lines if not line.startswith(_MARK)], own

"""What can be told of a streamed Hugging Face dataset from its stages. Other streams have none."""

import os
from collections.abc import Iterator
from typing import Any

from flockstep._errors import UsageError
from flockstep._worker import nested

# On each shard, these do what they would do to its rows in the whole. Others, such as `take`,
# would stop or start again in every shard.
_BY_ROW = ("Examples", "Arrow", "Rebatched", "Select", "Vertically", "Mapped", "Filtered", "Format")


def can_split(dataset: Any) -> bool:
    return all(
        type(stage).__name__.startswith(_BY_ROW) and not getattr(stage, "with_indices", False)
        for stage in _stages(dataset)
    )


def check(dataset: Any) -> None:
    names = " ".join(type(stage).__name__ for stage in _stages(dataset))
    if "BufferShuffled" in names:
        raise UsageError(
            "the buffer of a stream's .shuffle() is in no state, so a kill would lose it. Leave "
            "out .shuffle(): flockstep.data.Stream(dataset, block=N) shuffles N samples at a time"
        )
    if "Cycling" in names:
        raise UsageError(
            "interleave_datasets reads ahead on threads, whose random numbers a kill would change: "
            "give flockstep.data.Mixed its sources"
        )


def file_sizes(dataset: Any) -> list[int]:
    """Those of its files that are on this host."""
    given = nested.leaves([getattr(stage, "kwargs", None) for stage in _stages(dataset)])
    return [os.path.getsize(one) for one in given if isinstance(one, str) and os.path.isfile(one)]


def _stages(part: Any) -> Iterator[Any]:
    inner = [getattr(part, name, None) for name in ("_ex_iterable", "ex_iterable")]
    for stage in filter(lambda one: one is not None, [*inner, *getattr(part, "ex_iterables", [])]):
        yield stage
        yield from _stages(stage)

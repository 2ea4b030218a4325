"""Which kind of source a split of the data is."""

from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, default_collate

from flockstep._batches import Batches
from flockstep._data.flows import Flow, Mixed, as_flow, is_indexed
from flockstep._errors import UsageError
from flockstep._worker.feed.sampled import Sampled, collate_of
from flockstep._worker.feed.source import ByIndex, Collate, Made, Setting, Source
from flockstep._worker.feed.streamed import Streamed

_MOST_IN_A_VALIDATION_STREAM = 1_000_000


def source(name: str, data: Any, collate: Collate | None, setting: Setting) -> Source:
    size = setting.batch_size
    if isinstance(data, DataLoader):
        collate = collate_of(name, data, collate)
        if is_indexed(data.dataset):
            return Sampled(name, data, collate, setting)
        data, size = data.dataset, data.batch_size or 1
    collate = collate or default_collate
    if isinstance(data, Batches):
        return Made(data, setting)
    if is_indexed(data):
        return ByIndex(name, data, collate)
    if not (isinstance(data, Flow | Mixed) or hasattr(data, "__iter__")):
        raise UsageError(f"{name} is a {type(data).__name__}, and not a dataset")
    if setting.trains:
        mixed = data if isinstance(data, Mixed) else Mixed([as_flow(data)], [1])
        return Streamed(mixed, collate, size, setting)
    most = _MOST_IN_A_VALIDATION_STREAM
    if isinstance(data, Mixed) or len(samples := list(islice(data, most + 1))) > most:
        raise UsageError(f"{name} is read into memory, and has over {most} samples: take fewer")
    loader: Any = DataLoader(samples, size)  # type: ignore[arg-type]
    return Sampled(name, loader, collate, setting)

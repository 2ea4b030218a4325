"""Batches: tensors inside tuples, lists, dicts and dataclasses, to any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        children = batch.values()
    elif isinstance(batch, list | tuple):
        children = batch  # type: ignore[assignment]
    elif _is_record(batch):
        children = _fields(batch).values()
    else:
        yield batch
        return
    for child in children:
        yield from leaves(child)


def transform(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch of the same types, with `change` applied to each of its leaves."""
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            changed[key] = transform(value, change)
        return changed
    if isinstance(batch, list | tuple):
        items = [transform(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if _is_record(batch):
        record = copy.copy(batch)
        for name, value in _fields(batch).items():
            object.__setattr__(record, name, transform(value, change))
        return record
    return change(batch)


def combine(parts: Sequence[Any], join: Callable[[list[Any]], Any]) -> Any:
    """A batch like each of the `parts`, whose every leaf is the `join` of theirs."""
    columns = zip(*map(leaves, parts), strict=True)
    return transform(parts[0], lambda _: join(list(next(columns))))


def detached(batch: Any) -> Any:
    """A copy that keeps no graph, and that no later pass overwrites."""
    return transform(batch, lambda x: x.detach().clone() if isinstance(x, Tensor) else x)


def rows(batch: Any) -> int | None:
    """The first dimension of the first tensor that has one."""
    tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.dim())
    return next((len(tensor) for tensor in tensors), None)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}

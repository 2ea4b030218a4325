"""Files, which the runtime cuts into microshards, fetches, verifies and reads."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from flockstep._data.client import Client, DataError
from flockstep._data.formats import Format, Row
from flockstep._data.pipeline import Pipeline, whole
from flockstep._errors import UsageError

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Cache:
    """At most `cap` bytes of microshards, in `folder` or else `~/.cache/flockstep/data`."""

    folder: Location | None = None
    cap: int = 10 << 30


class Sharded(Pipeline):
    """The samples at `location`: a file, a folder or a pattern, here or behind HTTP or S3.

    With a `format`, all files are read once, unless an earlier process has left their index, and
    `save` may name a file for the registration that this makes. Without one, the saved
    `registration` is used, which by default is `flockstep.json` in the folder `location`.

    `transform` is applied to each sample as it is loaded. Remote data is always cached, and local
    data if `cache` is given. `options` are for S3, and `timeout` is in seconds for each request.
    """

    _KIND = "sharded"

    def __init__(
        self,
        location: Location,
        format: Format | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        window: int = 16,
        shuffle: bool = True,
        shard_size: int = 2 << 20,
        encoding: str | None = None,
        save: Location | None = None,
        registration: Location | None = None,
        cache: Cache | None = None,
        options: Mapping[str, str] | None = None,
        timeout: float = 60,
        attempts: int = 5,
    ) -> None:
        if not isinstance(format, Format | None):
            raise UsageError(f"the format is {format!r}: give one such as flockstep.data.Csv()")
        if format is not None and registration is not None:
            raise UsageError("a saved registration has its own format: give one or the other")
        self._transform = transform
        self._request = {
            "location": _absolute(location),
            "format": format and format._message(),
            "registration": _absolute(registration),
            "encoding": encoding,
            "shard_size": whole("shard_size", shard_size, least=1),
            "window": whole("window", window, least=1),
            "cache": cache and [_absolute(cache.folder), whole("the cap", cache.cap, least=0)],
            "options": dict(options or {}),
            "timeout_ms": round(1000 * timeout),
            "attempts": whole("attempts", attempts, least=1),
        }
        opened = self._open(save=_absolute(save))
        sizes, self._runs = opened["shards"], opened["runs"]
        super().__init__(
            opened["identity"], sum(sizes), shuffle=shuffle, shards=sizes, window=window
        )
        self.upstream = opened["upstream"]
        self.columns: list[str] = opened["columns"]
        """The names of a table's columns. There are none without a header."""
        self._format = opened["format"]["format"]
        names = self.columns
        self._places = {name: at for at, name in enumerate(names) if names.count(name) == 1}

    def prefetch(self, indices: Sequence[int]) -> None:
        """Starts to fetch the microshards that hold `indices`, and returns at once."""
        self._announce(0, 0, indices, ())

    def __deepcopy__(self, _: object) -> "Sharded":
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In another process, it is opened by that one's reader."""
        vars(self).update(state)
        if self._open()["identity"] != self.identity:
            raise DataError(f"{self.upstream} has changed since it was opened")

    def _open(self, save: str | None = None) -> Any:
        self._client = Client()
        opened, _ = self._client.ask("open", **self._request, save=save)
        self._handle = opened["handle"]
        return opened

    def _announce(
        self, step: int, index: int, samples: Sequence[int], nearby: Sequence[int]
    ) -> None:
        self._ask("announce", step=step, index=index, samples=list(samples), nearby=list(nearby))

    def _read(self, indices: list[int]) -> list[Any]:
        samples, data = self._client.ask("get", handle=self._handle, indices=indices)
        if self._format == "tokens":
            rows = torch.frombuffer(data, dtype=torch.int64).view(len(indices), -1) if data else ()
            samples = [row.clone() for row in rows]
        elif self._format.startswith("json"):
            samples = json.loads(data)
        elif samples is None:
            import msgpack

            samples = msgpack.unpackb(data, strict_map_key=False)
        elif self._format == "csv":
            samples = [
                Row(fields, numbers, self._places, partial(self._field, index))
                for index, (fields, numbers) in zip(indices, samples, strict=True)
            ]
        return list(map(self._apply, indices, samples) if self._transform else samples)

    def _apply(self, index: int, sample: Any) -> Any:
        try:
            return self._transform(sample) if self._transform else sample
        except (DataError, UsageError):
            raise
        except Exception as error:
            try:
                self._ask("reject", index=index, cause=f"the transform raised {error!r}")
            except DataError as located:
                # Not a usage error, so that the traceback is shown.
                raise DataError(str(located), usage=False) from error
            raise

    def _field(self, index: int, column: int | str, number: bool) -> Any:
        return self._ask("field", index=index, column=column, number=number)

    def _ask(self, request: str, **fields: Any) -> Any:
        return self._client.ask(request, handle=self._handle, **fields)[0]


def _absolute(location: Location | None) -> str | None:
    """The reader is another process, which does not follow this one's working directory."""
    if location is None:
        return None
    # A `Path`, such as `config.path` gives, keeps only one slash of a URL's two.
    text = re.sub(r"^(https?|s3):/(?!/)", r"\1://", os.fspath(location))
    return (
        os.path.join(os.getcwd(), os.path.expanduser(text)) if text and "://" not in text else text
    )

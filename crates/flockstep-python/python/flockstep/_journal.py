"""Reads a run's `events.jsonl` while it grows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]


class Journal:
    def __init__(self, path: Path, start: int = 0) -> None:
        self._path, self._position = path, start

    def news(self) -> Iterator[Event]:
        """The events that are whole, and have not been given yet."""
        if not self._path.exists():
            return
        with self._path.open("rb") as lines:
            lines.seek(self._position)
            for line in lines:
                if not line.endswith(b"\n"):
                    return
                self._position += len(line)
                try:
                    event = json.loads(line)
                except ValueError:
                    # A scheduler was killed while it wrote this line.
                    continue
                yield event

"""Feeds `on_event` from the run's journal. However slow it is, training does not wait for it."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from flockstep._journal import Event, Journal
from flockstep._worker.channel import Channel

POLL_SECONDS = 0.1


def follow(path: Path, start: int, on_event: Callable[[Event], object], channel: Channel) -> None:
    """Passes on each event from byte `start`, until the channel closes and none is left."""
    journal, tell, ending = Journal(path, start), forgiving(on_event), False
    while not ending:
        ending = channel.ready(POLL_SECONDS)
        for event in journal.news():
            tell(event)


def forgiving(on_event: Callable[[Event], object]) -> Callable[[Event], None]:
    """`on_event`, whose exceptions become one warning for each type."""
    failures = set[type]()

    def tell(event: Event) -> None:
        try:
            on_event(event)
        except Exception as error:
            if type(error) not in failures:
                failures.add(type(error))
                print("warning: on_event failed, and the run goes on:", file=sys.stderr)
                traceback.print_exc()

    return tell

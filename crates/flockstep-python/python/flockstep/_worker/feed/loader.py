"""Loads training batches before they are needed.

The runtime says which batches are likely to come next. Loader processes make them meanwhile; with
none, this process makes the next one while it waits for the device or for the runtime.

Invariants:
- A wrong guess, or one that fails, changes nothing: only a batch that is asked for is reported.
- A loader has at most `_DEPTH` guesses in hand, and its answers are small, so neither side blocks.
"""

import os
import signal
import socket
import traceback
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

import torch

from flockstep._worker import failure, process
from flockstep._worker.channel import Channel
from flockstep._worker.feed import parcel
from flockstep._worker.feed.source import Loaded, Order, Source

_DEPTH = 2


class Loader:
    def __init__(self, source: Source, workers: int) -> None:
        self._source = source
        self._processes: list[_Process] = []
        for _ in range(workers):
            self._processes.append(_Process(source, self._processes))
        self._guesses: list[Order] = []
        self._loaded: dict[Order, Any] = {}
        self._idle_failure: Exception | None = None

    def get(self, order: Order, guesses: list[Order]) -> Loaded:
        """The batch of `order`. The `guesses` replace the earlier ones."""
        if self._idle_failure is not None:
            raise self._idle_failure
        for guess in (order, *guesses):
            if guess not in self._guesses:
                self._source.announce(guess)
        self._guesses, wanted = guesses, {order, *guesses}
        self._loaded = {key: batch for key, batch in self._loaded.items() if key in wanted}
        if not self._processes:
            return self._loaded.pop(order, None) or self._source.load(order)

        self._collect(wanted)
        if order not in self._loaded:
            holder = self._holder(order) or self._assign(order)
            self._assign_guesses()
            while order not in self._loaded:
                self._receive(holder, wanted)
        self._assign_guesses()
        loaded: Loaded | failure.RemoteError = self._loaded.pop(order)
        if isinstance(loaded, failure.RemoteError):
            raise loaded
        return loaded

    def load_ahead(self) -> tuple[Order, Loaded] | None:
        """The first guess and its batch, if that is to be had without waiting for a loader.

        No request is open that could fail, so the next `get` reports a loader's death.
        """
        if not self._guesses:
            return None
        guess = self._guesses[0]
        if self._processes:
            try:
                self._collect(set(self._guesses))
                self._assign_guesses()
            except Exception as error:
                self._idle_failure = error
        elif guess not in self._loaded:
            with suppress(Exception):
                self._loaded[guess] = self._source.load(guess)
        if guess not in self._loaded or isinstance(self._loaded[guess], failure.RemoteError):
            return None
        return guess, self._loaded[guess]

    def close(self) -> None:
        while self._processes:
            self._processes.pop().end()

    def _holder(self, order: Order) -> "_Process | None":
        return next((loader for loader in self._processes if order in loader.pending), None)

    def _best_for(self, order: Order) -> "_Process":
        if order.reads:
            # Another would have to seek the lane, and read what this one has read.
            lane: int = max(read.lane for read in order.reads)
            return self._processes[lane % len(self._processes)]
        return min(self._processes, key=lambda loader: len(loader.pending))

    def _assign(self, order: Order) -> "_Process":
        loader = self._best_for(order)
        loader.pending.append(order)
        # If the loader has died, reading its answer says how.
        with suppress(OSError):
            loader.channel.send(asdict(order))
        return loader

    def _assign_guesses(self) -> None:
        for guess in self._guesses:
            room = len(self._best_for(guess).pending) < _DEPTH
            if room and guess not in self._loaded and not self._holder(guess):
                self._assign(guess)

    def _collect(self, wanted: set[Order]) -> None:
        for loader in self._processes:
            while loader.pending and loader.channel.ready():
                self._receive(loader, wanted)

    def _receive(self, loader: "_Process", wanted: set[Order]) -> None:
        try:
            answer, file = loader.channel.receive()
        except (EOFError, OSError):
            self._processes.remove(loader)
            raise failure.RemoteError({"error": loader.end(), "usage": False}) from None
        order = loader.pending.popleft()
        if order in wanted:
            self._loaded[order] = (
                failure.RemoteError(answer) if file is None else Loaded(*parcel.unpack(file))
            )
        elif file is not None:
            os.close(file)


class _Process:
    def __init__(self, source: Source, siblings: "list[_Process]") -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.pending: deque[Order] = deque()
        self._pid = process.fork()
        if self._pid == 0:
            for loader in [self, *siblings]:
                loader.channel.close()
            _serve(Channel(theirs), source)
        theirs.close()

    def end(self) -> str:
        """Ends the process if it still runs, and says how it ended."""
        os.kill(self._pid, signal.SIGKILL)
        self.channel.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return f"loader process {self._pid} ended with {how}"


def _serve(channel: Channel, source: Source) -> NoReturn:
    try:
        torch.set_num_threads(1)
        while True:
            order = Order.of(channel.receive()[0])
            try:
                file = parcel.pack(tuple(source.load(order)))
            except BaseException as error:
                channel.send(failure.describe(error))
            else:
                channel.send({}, file)
                os.close(file)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)

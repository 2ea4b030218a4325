"""Answers the runtime's requests, one at a time. `protocol.rs` describes each."""

import gc
import os
import socket
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flockstep._worker import backend, codec, failure, memory, observer, process
from flockstep._worker.build import Built
from flockstep._worker.channel import Channel, Message
from flockstep._worker.copier import Copier
from flockstep._worker.feed.source import Order
from flockstep._worker.groups import libraries
from flockstep._worker.memory import Buffer, Buffers
from flockstep._worker.outbox import Destination
from flockstep._worker.replica import Replica
from flockstep._worker.slots import Place
from flockstep._worker.state import Snapshot

# Evaluation is among them because some modules merge weights in `eval()`.
_MAY_CHANGE_STATE = {"step", "evaluated", "load", "load_frozen", "evaluate", "finish"}
_MAY_CHANGE_STATE |= {"hold", "follow", "take", "settle"}


def serve(connection: socket.socket) -> None:
    """Returns when the runtime closes the channel."""
    channel = Channel(connection)
    process.prepare(channel)
    server, buffers = Server(channel), Buffers()
    while True:
        try:
            message, file = channel.receive()
        except (EOFError, ConnectionError):
            return
        request = message["request"]
        operation = request.pop("op")
        try:
            if message["buffer"] is not None:
                request["buffer"] = buffers.lent(message["buffer"], file)
            elif file is not None:
                request["file"] = file
            server.before(operation)
            answer = {"done": getattr(server, operation)(**request)}
        except BaseException as error:
            kind = "out_of_memory" if failure.is_out_of_memory(error) else "failed"
            answer = {kind: failure.describe(error)}
        # A buffer that is lent for one request is unmapped here.
        request.clear()
        channel.send(answer)
        if "done" in answer:
            server.after(operation, answer["done"])


class Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._described: list[Tensor] = []
        self._listed: list[Tensor] = []
        """Those of them that are wanted."""
        self._copier = Copier()
        self._make_room: Callable[[], None] = lambda: None

    @cached_property
    def _replica(self) -> Replica:
        """Made at the first request that needs the device, which a mere check never makes."""
        return Replica(self._built)

    def hardware(self) -> Message:
        return backend.survey()

    def debug(self, file: int) -> None:
        os.dup2(file, 0)
        failure.hide_libraries()

    def build(self, **settings: Any) -> Message:
        self._built = Built(settings, self._total_steps)
        description = self._built.describe()
        # What exists now lasts for the whole run, so collections need not walk it again.
        gc.freeze()
        process.return_freed_memory()
        return description

    def prepare(self, batches: list[Message]) -> None:
        orders = list(map(Order.of, batches))
        self._replica.prepare(orders, lambda: self._channel.send({"compiling": None}))
        process.return_freed_memory()

    def probe(self, batch: Message) -> Message:
        seconds = self._replica.probe(Order.of(batch))
        process.return_freed_memory()
        found = libraries.available(self._built.backend.device)
        return self._built.backend.describe() | {"seconds": seconds, "libraries": found}

    def compute(
        self,
        batch: Message,
        whole: list[Message],
        ahead: list[Message],
        target: str | None,
        forget: list[str],
        buffer: Buffer | None = None,
        **place: Any,
    ) -> Message | str:
        self._replica.sums.forget(forget)
        train = self._built.train
        order = train.placed(Order.of(batch), is_due=True)
        guesses, all_ = ([train.placed(Order.of(one)) for one in own] for own in (ahead, whole))
        if whole:
            all_ = [one for one in all_ if not one.reads or train.load(one).samples]
            self._replica.subtree.coupling.couple(all_)
        try:
            self._replica.retry()
            outbox = self._destination(target, buffer)
            return self._replica.subtree.compute(order, guesses, Place(**place), outbox)
        except BaseException as error:
            # What is left of the device's memory may have to do for a checkpoint.
            self._replica.subtree.clear()
            if failure.is_out_of_memory(error):
                self._make_room()
            raise

    def unload(self, named: str | None, buffer: Buffer) -> None:
        self._replica.unload(self._replica.outbox(buffer, self._exported), named)

    def open_groups(self, file: int) -> None:
        replica, channel = self._replica, Channel(socket.socket(socket.AF_UNIX, fileno=file))
        # Some builds of torch have no `torch.distributed`, and are never told to join.
        if torch.distributed.is_available():
            from flockstep._worker.groups.member import Groups

            groups = Groups(channel, replica.device, replica.packing, replica.sums)
            self._make_room = groups.make_room

    def step(
        self,
        means: Message,
        named: str | None,
        forget: list[str],
        buffer: Buffer | None = None,
        **update: Any,
    ) -> Message:
        self._replica.sums.forget(forget, before_update=True)
        finite = self._replica.step(update, means, buffer, named)
        return {"finite": finite, "remarks": self._replica.remarks()}

    def hold(self, units: list[int]) -> None:
        # The state that it was built with is moved to the device first.
        _ = self._replica
        self._built.shares.hold(units)
        process.return_freed_memory()

    def publish(self, units: list[int], buffer: Buffer) -> str:
        self._replica.device.pin(buffer)
        return self._built.shares.publish(set(units), self._replica.packing.places(buffer))

    def follow(self, notes: str) -> None:
        self._built.shares.follow(notes)

    def take(self, units: list[int], contents: Message, offsets: list[int], buffer: Buffer) -> None:
        self._built.state.take(set(units), _borrowed(contents, offsets, buffer))

    def settle(self, buffer: Buffer | None = None) -> Message:
        self._replica.settle(buffer)
        return self._replica.remarks()

    def evaluate(self, split: int, seed: int, samples: list[int]) -> Message:
        return self._replica.evaluate(split, seed, samples)

    def gather(self, predictions: str, seed: int, first: bool, last: bool) -> Message:
        return self._replica.gather(predictions, seed, first=first, last=last)

    def evaluated(self, metrics: Message, seed: int) -> Message:
        self._replica.evaluated({name: float(text) for name, text in metrics.items()}, seed)
        return self._replica.remarks()

    def set(self, values: Message) -> None:
        for key, value in values.items():
            self._built.config._hot[key]._set(codec.decode_plain(value))

    def describe(self, part: str) -> Message:
        # A rebuild reads the state and then ends this process. Constants are part of the same save.
        if part != "constants":
            self._copier.wait()
        state = self._replica.state
        parts = {"state": state.snapshot, "weights": state.weights, "constants": state.constants}
        snapshot = parts[part]()
        self._listed = self._described = [*snapshot.model.values(), *snapshot.state.values()]
        model, others = (
            [
                {
                    "name": name,
                    "dtype": codec.DTYPES[t.dtype],
                    "shape": t.shape,
                    "absent": t.is_meta,
                }
                for name, t in tensors.items()
            ]
            for tensors in (snapshot.model, snapshot.state)
        )
        return {"model": model, "state": others, "values": snapshot.values}

    def narrow(self, kept: list[int]) -> None:
        self._listed = [self._listed[number] for number in kept]

    def read(self, first: int, offsets: list[int], buffer: Buffer) -> None:
        for index, offset in enumerate(offsets, first):
            tensor = self._listed[index]
            memory.view(buffer.bytes, offset, tensor.dtype, tensor.shape).copy_(tensor)
        if first + len(offsets) == len(self._listed):
            self._listed = self._described = []

    def copy(self, offsets: list[int], compared: bool, file: int) -> None:
        tensors, whole = list(zip(self._listed, offsets, strict=True)), self._described
        self._listed = self._described = []
        report = Channel(socket.socket(socket.AF_UNIX, fileno=file))
        self._copier.start(tensors, self._replica.state.steady(), report, whole if compared else [])

    def load(self, contents: Message, offsets: list[int], buffer: Buffer) -> Message:
        self._replica.load(_borrowed(contents, offsets, buffer))
        process.return_freed_memory()
        return self._replica.remarks()

    def load_frozen(self, contents: Message, offsets: list[int], buffer: Buffer) -> str | None:
        self._built.state.load_frozen(_borrowed(contents, offsets, buffer).model)
        return self._built.inventory.frozen_digest()

    def finish(self, folder: str, seed: int) -> bool:
        return self._replica.export(Path(folder), seed)

    def observe(self, journal: str, start: int) -> None:
        self._built.loader.close()
        self._observer = Path(journal), start, self._built.workload.on_event
        # The model is freed, unless `on_event` refers to it.
        del self._built
        vars(self).pop("_replica", None)
        self._listed = self._described = []
        gc.unfreeze()
        gc.collect()
        process.return_freed_memory()

    def before(self, operation: str) -> None:
        if operation in _MAY_CHANGE_STATE:
            self._copier.wait()

    def after(self, operation: str, answer: object) -> None:
        """Does what should not delay the answer."""
        if operation == "compute" and answer == "partway":
            with self._replica.subtree.stopwatch.loading():
                self._replica.subtree.feeder.run_ahead()
        elif operation == "compute" and not self._channel.ready():
            self._replica.subtree.feeder.run_ahead()
        elif operation == "observe" and (on_event := self._observer[2]):
            observer.follow(*self._observer[:2], on_event, self._channel)

    def _destination(self, target: str | None, buffer: Buffer | None) -> Destination | None:
        if target is not None:
            return self._replica.sums.get_or_make(target)
        return None if buffer is None else self._replica.outbox(buffer, self._exported)

    def _exported(self, end: int) -> None:
        self._channel.send({"exported": end})

    def _total_steps(self, length: int | None, drop_last: bool) -> int:
        self._channel.send({"total_steps": {"len": length, "drop_last": drop_last}})
        return int(self._channel.receive()[0]["steps"])


def _borrowed(contents: Message, offsets: list[int], buffer: Buffer) -> Snapshot:
    places = iter(offsets)
    dtypes = codec.NAMED_DTYPES
    model, state = (
        {
            t["name"]: codec.absent(t["dtype"], t["shape"])
            if t["absent"]
            else memory.view(buffer.bytes, next(places), dtypes[t["dtype"]], t["shape"])
            for t in contents[part]
        }
        for part in ("model", "state")
    )
    return Snapshot(model, state, contents["values"], memory.discard)

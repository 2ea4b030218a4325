"""Adds up a step's subtrees across a group, a chunk at a time.

Each member gets its slice of every subtree's chunk, adds those in the order of the tree, and gives
the result to all. The library adds nothing, because its order would depend on the cluster.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flockstep._worker.channel import Message
from flockstep._worker.groups.libraries import Library
from flockstep._worker.groups.sums import SLICE_MULTIPLE, FlatSum, Sums
from flockstep._worker.packing import MOST_BUCKET_BYTES, Packing

_WIRE = {"none": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


class _Stage:
    """As `additions.rs` describes it."""

    def __init__(
        self,
        library: Library,
        peers: list[int],
        turns: list[list[int]],
        additions: list[Message],
        roots: list[int],
    ) -> None:
        self._library, self._additions, self._roots = library, additions, roots
        self._backend, self.peers = library.backends[tuple(peers)], len(peers)
        self._turns = [[int(peer in senders) for peer in peers] for senders in map(set, turns)]

    def run(self, own: Sequence[Tensor], width: int, wire: torch.dtype) -> list[Tensor]:
        """Deals out the `own` subtrees in slices of `width`, and adds up those that it gets."""
        library, senders = self._library, list(map(sum, self._turns))
        room = library.scratch(self._backend, sum(senders) * width * wire.itemsize)
        rows = room.view(wire).view(sum(senders), width)
        scattering = []
        for turn, counts in enumerate(self._turns):
            received, sends = rows[sum(senders[:turn]) :][: senders[turn]], turn < len(own)
            sent = _narrow(own[turn], wire).view(self.peers, width) if sends else rows[:0]
            to = [int(sends)] * self.peers
            scattering.append(self._backend.alltoall_base(received, sent, counts, to))
        for work in scattering:
            library.wait(work)
        rows = _add(rows.float(), self._additions)
        return [rows[root] for root in self._roots]


class Reduction:
    def __init__(self, library: Library, stages: list[Message]) -> None:
        self._library, self._stages = library, [_Stage(library, **stage) for stage in stages]
        self._multiple = library.seat.size * SLICE_MULTIPLE
        self._gathering: list[tuple[list[Any], Tensor, Tensor]] = []
        """The gather in flight, with where it lands and where that belongs."""

    def run(self, packing: Packing, sums: Sums, order: Message) -> None:
        device, check = self._library.device, self._library.check
        subtrees = [sums.wait_for(name, check) for name in order["subtrees"]]
        total: FlatSum | None = None
        for start, end, wire in self._chunks(packing, _WIRE[order["compression"]]):
            for subtree in subtrees:
                device.follow(subtree.wait_for(min(end, packing.buckets[-1].end // 4), check))
            if total is None:
                # Not before now, when the last step's sum is free to be used again.
                total = sums.get_or_make(order["total"])
                sums.drop_spares()
                device.follow(total.unused)
            self._exchange([it.values[start:end] for it in subtrees], total.values[start:end], wire)
        self._finish()

    def try_out(self, rows: Tensor) -> float:
        """Adds up all `rows` but the last, which is the host's sum. Returns the seconds taken."""
        *own, expected = rows
        device, elements = self._library.device.name, len(expected)
        values = torch.zeros(len(rows), self._round_up(elements), dtype=rows.dtype, device=device)
        for place, subtree in zip(values, own, strict=False):
            place[:elements] = subtree
        self._library.finish()
        started = time.perf_counter()
        self._exchange(list(values[:-1]), values[-1], torch.float32)
        self._finish()
        seconds, found = time.perf_counter() - started, values[-1, :elements].cpu()
        same = found.view(torch.int32) == expected.view(torch.int32)
        if wrong := int((~same & ~(found.isnan() & expected.isnan())).sum()):
            raise RuntimeError(f"its sum differs from the host's in {wrong} of {elements} values")
        return seconds

    def _chunks(
        self, packing: Packing, wire: torch.dtype
    ) -> Iterator[tuple[int, int, torch.dtype]]:
        """The buckets, cut so that all slices of a chunk are equal."""
        ends = [(bucket.end // 4, wire) for bucket in packing.buckets[:-1]]
        if wire != torch.float32:
            # Buffers are values, not gradients: a variance that is rounded to 0 never recovers.
            ends.append((packing.parameters_end // 4, wire))
        ends.append((self._round_up(packing.buckets[-1].end // 4), torch.float32))
        start, most = 0, self._round_up(MOST_BUCKET_BYTES // 4)
        for limit, dtype in ends:
            while (end := min(limit - limit % self._multiple, start + most)) > start:
                yield start, end, dtype
                start = end

    def _round_up(self, elements: int) -> int:
        return -(-elements // self._multiple) * self._multiple

    def _exchange(self, own: Sequence[Tensor], total: Tensor, wire: torch.dtype) -> None:
        self._library.check_all()
        if len(self._stages) > 1:
            # Collectives of several communicators could block each other on the device.
            self._land()
        width = len(total)
        for stage in self._stages:
            width //= stage.peers
            own = stage.run(own, width, wire)
        # The gather before this one has had its time. To wait for it bounds the memory in flight.
        self._land()
        is_direct = wire == total.dtype and len(self._stages) == 1
        landing = total if is_direct else torch.empty_like(total, dtype=wire)
        works = self._library.gather(landing, _narrow(own[0], wire))
        self._gathering.append((works, landing, total))

    def _land(self) -> None:
        while self._gathering:
            works, landing, total = self._gathering.pop()
            for work in works:
                self._library.wait(work)
            if landing is not total:
                # Ranks go host by host, but the first stage has cut the chunk among a host's own.
                within, size = self._stages[0].peers, self._library.seat.size
                by_rank = landing.view(size // within, within, -1)
                total.view(within, size // within, -1).copy_(by_rank.transpose(0, 1))

    def _finish(self) -> None:
        self._land()
        self._library.finish()


def _add(rows: Tensor, additions: list[Message]) -> Tensor:
    for addition in additions:
        into, source = (
            rows[addition[side] :: addition["stride"]][: addition["count"]]
            for side in ("into", "source")
        )
        into.add_(source)
    return rows


def _narrow(values: Tensor, wire: torch.dtype) -> Tensor:
    """As through the host, a value that is finite stays so."""
    if wire == torch.float16:
        limit = torch.finfo(wire).max
        values = values.clamp(-limit, limit).where(values.isfinite(), values)
    return values.to(wire)

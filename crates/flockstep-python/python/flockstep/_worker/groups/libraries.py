"""NCCL and Gloo, through private backends of `torch.distributed`, and all in which they differ.

A group's own thread makes all calls, the abort too, as that is not safe beside another call. So the
thread never waits for a peer without calling `check`, which raises once it is to leave. Only if it
is stuck within the library does another thread abort.
"""

import ipaddress
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flockstep._worker.channel import Message
from flockstep._worker.device import Device
from flockstep._worker.groups.sums import POLL_SECONDS

# Before it, a communicator that does not block could not be aborted, or could hang.
_LEAST_NCCL = (2, 27)
# A collective waits for as long as a peer computes. The scheduler decides when that is too long.
_LONGEST_WAIT = timedelta(hours=1)
_UNUSED_TAG = 1


@dataclass(frozen=True)
class Seat:
    library: str
    rank: int
    size: int
    per_host: int
    shares_gpu: bool
    address: str
    seconds: float
    """How long it may take to connect."""

    def teams(self) -> dict[str, range]:
        """The ranks of the whole group, and those that this one deals with in each stage."""
        teams = {"all": range(self.size)}
        if 1 < self.per_host < self.size:
            host, place = divmod(self.rank, self.per_host)
            teams[f"host-{host}"] = range(host * self.per_host, (host + 1) * self.per_host)
            teams[f"place-{place}"] = range(place, self.size, self.per_host)
        return teams


def available(device: torch.device) -> Message:
    """Answers as `Libraries` in `flockstep-core`."""
    has_gloo = dist.is_available() and dist.is_gloo_available()
    gloo = {"Ok": str(torch.__version__)} if has_gloo else {"Err": "a worker's torch has no Gloo"}
    if device.type != "cuda":
        return {"nccl": {"Err": "a worker has no CUDA GPU"}, "gloo": gloo, "gpu": None}
    if not (dist.is_available() and dist.is_nccl_available()):
        return {"nccl": {"Err": "a worker's torch has no NCCL"}, "gloo": gloo, "gpu": None}
    version = torch.cuda.nccl.version()
    found, least = (".".join(map(str, parts)) for parts in (version, _LEAST_NCCL))
    if version < _LEAST_NCCL:
        lack = f"a worker has NCCL {found}, and not {least} or later"
        return {"nccl": {"Err": lack}, "gloo": gloo, "gpu": None}
    gpu = str(torch.cuda.get_device_properties(device).uuid)
    return {"nccl": {"Ok": found}, "gloo": gloo, "gpu": gpu}


class Library:
    def __init__(self, seat: Seat, device: Device, check: Callable[[], None]) -> None:
        self.seat, self.device, self.check = seat, device, check
        self.backends: dict[tuple[int, ...], Any] = {}
        """One for each team, since a backend connects every two of its ranks."""
        self._timeout = timedelta(seconds=seat.seconds)
        self._aborted = threading.Lock()
        self._scratch: dict[Any, Tensor] = {}

    def connect(self, store: "dist.Store") -> None:
        # NCCL never frees the thread and the sockets with which it waits for a peer that has died.
        store.set(f"here/{self.seat.rank}", "")
        store.wait([f"here/{rank}" for rank in range(self.seat.size) if rank != self.seat.rank])
        for name, team in self.seat.teams().items():
            own = dist.PrefixStore(name, store)
            self.backends[tuple(team)] = self._connect(own, team.index(self.seat.rank), len(team))

    def scratch(self, backend: Any, size: int) -> Tensor:
        """So many bytes for a `backend` to receive in, until its next use. New pages are slow."""
        if backend not in self._scratch or len(self._scratch[backend]) < size:
            self._scratch[backend] = torch.empty(size, dtype=torch.uint8, device=self.device.name)
        return self._scratch[backend][:size]

    def gather(self, slices: Tensor, own: Tensor) -> list[Any]:
        """Starts to fill `slices` with each rank's `own`."""
        return [self.backends[tuple(range(self.seat.size))]._allgather_base(slices, own)]

    def wait(self, work: Any) -> None:
        """Makes what is given to the device from now on wait for a collective."""
        work.wait()

    def check_all(self) -> None:
        """As `check`, and raises too if the library has found a peer gone."""
        self.check()

    def finish(self) -> None:
        """Returns once the device has done all that this thread has given it."""
        done = self.device.mark()
        while not done.query():
            self.check_all()
            time.sleep(5e-5)
        self.check_all()

    def be_patient(self) -> None:
        for backend in self.backends.values():
            backend._set_default_timeout(_LONGEST_WAIT)

    def abort(self) -> None:
        """Ends every collective, whatever the peers do. Only the first call does anything."""
        if self._aborted.acquire(blocking=False):
            for backend in list(self.backends.values()):
                # It has failed already, and nothing else is left to try.
                with suppress(RuntimeError):
                    backend._set_default_timeout(self._timeout)
                    self._abort(backend)

    def close(self) -> None:
        """Frees all that it has, and returns once the device does nothing more for it."""
        self.abort()
        self.backends, self._scratch = {}, {}
        self.device.mark().synchronize()

    def _connect(self, store: "dist.Store", rank: int, size: int) -> Any:
        raise NotImplementedError

    def _abort(self, backend: Any) -> None:
        backend.abort()


class Nccl(Library):
    def connect(self, store: "dist.Store") -> None:
        # At a peer's death torch would end the process, as torchrun even asks it to, or else sleep
        # for a minute while it holds a lock.
        for name in ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "ENABLE_MONITORING"):
            os.environ[f"TORCH_NCCL_{name}"] = "0"
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = os.environ["TORCH_NCCL_PROPAGATE_ERROR"] = "0"
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1"
        os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(max(round(self.seat.seconds), 1))
        # It would otherwise connect in the middle of a step, for each size that is new to it.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        # Its status service would answer any user of this host, on a port that is never closed.
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        if ipaddress.ip_address(self.seat.address).is_loopback:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        if self.seat.shares_gpu:
            # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            os.environ.setdefault("NCCL_HOSTID", uuid.uuid4().hex)
        super().connect(store)

    def check_all(self) -> None:
        self.check()
        for backend in self.backends.values():
            if (error := backend.get_error().name) != "SUCCESS":
                raise RuntimeError(f"NCCL reports {error}; NCCL_DEBUG=WARN logs why")

    def _connect(self, store: "dist.Store", rank: int, size: int) -> Any:
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
        options.config.blocking, options.is_high_priority_stream = 0, True
        options._timeout = self._timeout
        backend = kind(store, rank, size, options)
        try:
            backend.eager_connect_single_device(self.device.name)
        except BaseException:
            with suppress(RuntimeError):
                backend.abort()
            raise
        return backend


class Gloo(Library):
    def gather(self, slices: Tensor, own: Tensor) -> list[Any]:
        # Gloo's own gather goes through a new tensor, and copies everything twice.
        backend = self.backends[tuple(range(self.seat.size))]
        rows = slices.view(self.seat.size, -1)
        rows[self.seat.rank].copy_(own)
        return [backend.broadcast(row, rank) for rank, row in enumerate(rows)]

    def wait(self, work: Any) -> None:
        while not work.is_completed():
            self.check()
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_SECONDS))
        work.wait()

    def _connect(self, store: "dist.Store", rank: int, size: int) -> Any:
        kind: Any = dist.ProcessGroupGloo
        options = kind._Options()
        options._timeout = self._timeout
        names = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
        own = {"interface": names[0]} if names else {"hostname": self.seat.address}
        options._devices = [kind.create_device(**own)]
        return kind(store, rank, size, options)

    def _abort(self, backend: Any) -> None:
        # Gloo's own abort leaves a call waiting for a frozen peer. But a receive that times out
        # closes every connection. It fails sooner than that on one that is closed already.
        for peer in set(range(backend.size())) - {backend.rank()}:
            with suppress(RuntimeError):
                never = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))


KINDS: dict[str, type[Library]] = {"nccl": Nccl, "gloo": Gloo}

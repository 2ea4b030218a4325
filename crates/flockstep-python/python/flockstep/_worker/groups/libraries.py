"""NCCL and Gloo, through private backends of `torch.distributed`, and all in which they differ.

Only a group's own thread calls its backend, as NCCL's abort must not run beside another call. So
that thread never waits for a peer without calling `check`, which raises once it is to leave.
"""

import ipaddress
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from flockstep._worker.channel import Message
from flockstep._worker.device import Device
from flockstep._worker.groups.sums import POLL_SECONDS

# Before it, a communicator that does not block could not be aborted, or could hang.
_LEAST_NCCL = (2, 27)
# The scheduler decides when a collective has taken too long.
_FOR_EVER = timedelta(days=7)
_UNUSED_TAG = 1


@dataclass(frozen=True)
class Seat:
    library: str
    rank: int
    size: int
    shares_gpu: bool
    address: str
    seconds: float
    """How long it may take to connect."""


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
    backend: Any = None

    def __init__(self, seat: Seat, device: Device, check: Callable[[], None]) -> None:
        self.seat, self.device, self.check = seat, device, check

    def connect(self, store: "dist.Store") -> None:
        raise NotImplementedError

    def wait(self, work: Any) -> None:
        """Makes what is given to the device from now on wait for a collective."""
        work.wait()

    def finish(self) -> None:
        """Returns once the device has done all that this thread has given it."""
        done = self.device.mark()
        while not done.query():
            self.check()
            self._check_peers()
            time.sleep(5e-5)
        self._check_peers()

    def stop_timing(self) -> None:
        """Once all is connected, a collective may wait for as long as a peer computes."""
        self.backend._set_default_timeout(_FOR_EVER)

    def close(self) -> None:
        """Ends every collective, whatever the peers do, and frees all that the backend has."""
        try:
            if self.backend is not None:
                self._abort()
        finally:
            self.backend = None
        self.device.mark().synchronize()

    def _abort(self) -> None:
        self.backend.abort()

    def _check_peers(self) -> None:
        pass


class Nccl(Library):
    def connect(self, store: "dist.Store") -> None:
        # Torch would end the process at a peer's death, and torchrun even asks it to.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        for name in ("BLOCKING_WAIT", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "PROPAGATE_ERROR"):
            os.environ[f"TORCH_NCCL_{name}"] = "0"
        os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(max(round(self.seat.seconds), 1))
        if ipaddress.ip_address(self.seat.address).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # Its status service would answer any user of this host, on a port that is never closed.
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        if self.seat.shares_gpu:
            # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            os.environ.setdefault("NCCL_HOSTID", uuid.uuid4().hex)
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
        options.config.blocking, options.is_high_priority_stream = 0, True
        options._timeout = timedelta(seconds=self.seat.seconds)
        self.backend = kind(store, self.seat.rank, self.seat.size, options)
        self.backend.eager_connect_single_device(self.device.name)

    def _check_peers(self) -> None:
        if (error := self.backend.get_error().name) != "SUCCESS":
            raise RuntimeError(f"NCCL reports {error}; NCCL_DEBUG=WARN logs why")


class Gloo(Library):
    def connect(self, store: "dist.Store") -> None:
        kind: Any = dist.ProcessGroupGloo
        options = kind._Options()
        options._timeout = timedelta(seconds=self.seat.seconds)
        names = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
        own = {"interface": names[0]} if names else {"hostname": self.seat.address}
        options._devices = [kind.create_device(**own)]
        self.backend = kind(store, self.seat.rank, self.seat.size, options)

    def wait(self, work: Any) -> None:
        while not work.is_completed():
            self.check()
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_SECONDS))
        work.wait()

    def _abort(self) -> None:
        # Gloo's own abort leaves a call waiting for a frozen peer. But a receive that times out
        # closes every connection. It fails sooner than that on one that is closed already.
        for peer in set(range(self.seat.size)) - {self.seat.rank}:
            with suppress(RuntimeError):
                never = self.backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))


KINDS: dict[str, type[Library]] = {"nccl": Nccl, "gloo": Gloo}

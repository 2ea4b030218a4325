"""Runs as `python -c`. It serves the package from the sources that the runtime sends.

It is written for any Python 3, so that one that is too old can say so.
"""

import sys

# `-c` puts the working directory first, where a user's `random.py` would hide the real one.
if sys.path[0] == "":
    del sys.path[0]

import ctypes
import gc
import importlib.abc
import importlib.util
import json
import os
import signal
import socket

PR_SET_PDEATHSIG = 1
ROOT = "<flockstep>/"


class Embedded(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, sources: "dict[str, str]") -> None:
        self.sources = sources

    def find_spec(self, fullname: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        found = self.get_filename(fullname)
        return importlib.util.spec_from_loader(fullname, self) if found else None

    def get_filename(self, fullname: str) -> str:
        stem = fullname.replace(".", "/")
        paths = [path for path in (stem + ".py", stem + "/__init__.py") if path in self.sources]
        return ROOT + paths[0] if paths else ""

    def get_data(self, path: str) -> bytes:
        if path[len(ROOT) :] not in self.sources:
            raise FileNotFoundError(path)
        return self.sources[path[len(ROOT) :]].encode()


def refuse(channel: socket.socket, reason: str) -> None:
    advice = "; activate an environment that will do, or name its interpreter with --python-exe"
    answer = json.dumps({"failed": {"error": reason + advice, "usage": True}}).encode()
    channel.sendall(len(answer).to_bytes(4, "little") + answer)
    # The runtime ends this process when it has read the answer.
    while channel.recv(4096):
        pass


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        # A handler, because programs that the user's code starts would inherit `SIG_IGN`.
        signal.signal(stop, lambda *_: None)
    # If the worker has died before this, its channel is closed, which ends this process too.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = socket.socket(socket.AF_UNIX, fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    length = int.from_bytes(channel.recv(4, socket.MSG_WAITALL), "little")
    sources = b""
    while len(sources) < length:
        sources += channel.recv(length - len(sources)) or sys.exit(1)
    sys.meta_path.insert(0, Embedded(json.loads(sources.decode())))

    python = sys.executable
    if sys.hexversion < 0x030A0000:
        return refuse(channel, python + " is older than Python 3.10")
    # Collections take a third of the time of importing torch, and find next to nothing.
    gc.disable()
    try:
        import torch
    except (ImportError, OSError) as error:
        install = "install it with `" + python + " -m pip install torch`"
        return refuse(channel, python + " cannot import torch (" + str(error) + "): " + install)
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
        return refuse(
            channel, python + " has torch " + torch.__version__ + ", and not 2.4 or later"
        )

    # Any optimizer would import it.
    import torch._dynamo

    from flockstep._worker.server import serve

    gc.freeze()
    gc.enable()
    return serve(channel)


if __name__ == "__main__":
    main()

"""The data of the data benchmark: its files, and a server that counts what each host fetches."""

import contextlib
import json
import random
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pyarrow.parquet

_DRAW = random.Random(0)
_WORDS = ["".join(_DRAW.choices("etaoinshrdlu", k=_DRAW.randint(2, 9))) for _ in range(20_000)]
_TEXT = " ".join(_DRAW.choices(_WORDS, k=2_000_000))


def rows(file: int, count: int, size: int) -> list[dict[str, Any]]:
    draw = random.Random(file)
    starts = (draw.randrange(len(_TEXT) - size) for _ in range(count))
    return [{"text": _TEXT[at : at + size], "label": at % 10} for at in starts]


def write(folder: Path, kind: str, files: int, count: int, size: int) -> Path:
    """`files` files of `count` rows, each with a text of `size` bytes."""
    folder.mkdir()
    for file in range(files):
        path, own = folder / f"{file:04}.{kind}", rows(file, count, size)
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(own), path, row_group_size=1000)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in own))
    return folder


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[tuple[str, Counter[str]]]:
    """Its URL, and the bytes sent to each host. A host asks for `URL/HOST/FILE`."""
    sent, lock = Counter[str](), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            _, host, name = self.path.split("/")
            size, wanted = (folder / name).stat().st_size, self.headers["Range"]
            first, last = map(int, wanted[6:].split("-")) if wanted else (0, size - 1)
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(last + 1 - first))
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
            self.end_headers()
            if self.command == "GET":
                with lock:
                    sent[host] += last + 1 - first
                with (folder / name).open("rb") as file, contextlib.suppress(ConnectionError):
                    self.connection.sendfile(file, first, last + 1 - first)

        do_HEAD = do_GET

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()

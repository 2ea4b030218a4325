"""Messages on a private socket: a little-endian `u32` length and JSON, with at most one file."""

import json
import select
import socket
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]


def as_text(values: Mapping[str, float]) -> dict[str, str]:
    """Floats go as text, because JSON has no NaN."""
    return {name: repr(value) for name, value in values.items()}


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: Message, file: int | None = None) -> None:
        body = json.dumps(message, allow_nan=False, separators=(",", ":")).encode()
        frame = len(body).to_bytes(4, "little") + body
        sent = 0 if file is None else socket.send_fds(self._socket, [frame[:1]], [file])
        self._socket.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Message, int | None]:
        """The next message and the descriptor that came with it. Raises `EOFError` at the end."""
        start, files, _, _ = socket.recv_fds(self._socket, 4, 1, socket.MSG_CMSG_CLOEXEC)
        length = int.from_bytes(start + self._exactly(4 - len(start)), "little")
        return json.loads(self._exactly(length)), files[0] if files else None

    def ready(self, seconds: float = 0) -> bool:
        """Whether a message, or the end, arrives within `seconds`."""
        return bool(self._poll.poll(1000 * seconds))

    def close(self) -> None:
        self._socket.close()

    def _exactly(self, count: int) -> bytes:
        parts = []
        while count:
            parts.append(self._socket.recv(count))
            if not parts[-1]:
                raise EOFError
            count -= len(parts[-1])
        return b"".join(parts)

"""Messages between the launcher and one worker, over a socket pair that nobody else can reach."""

import pickle
import socket
import struct
from contextlib import suppress
from typing import Any

import cloudpickle

_LENGTH = struct.Struct("=Q")


class Channel:
    """Works on a blocking socket, and on a non-blocking one, where a frozen peer stalls nothing."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.is_open = True
        self._inbox = bytearray()
        self._outbox = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any) -> None:
        payload = cloudpickle.dumps(message)
        self._outbox += _LENGTH.pack(len(payload)) + payload
        self.flush()

    def flush(self) -> None:
        with suppress(BlockingIOError):
            try:
                while self._outbox:
                    del self._outbox[: self.sock.send(self._outbox, socket.MSG_NOSIGNAL)]
            except ConnectionError:
                self._outbox.clear()  # The peer is gone, as reading will tell.

    def receive(self) -> list[Any]:
        """The messages that have arrived. A blocking socket waits for one, or for the end."""
        messages: list[Any] = []
        with suppress(BlockingIOError):
            while self.is_open and not (messages and self.sock.getblocking()):
                try:
                    data = self.sock.recv(1 << 18)
                except ConnectionError:
                    data = b""
                self.is_open = bool(data)
                self._inbox += data
                while (payload := self._take()) is not None:
                    messages.append(pickle.loads(payload))
        return messages

    def _take(self) -> bytearray | None:
        if len(self._inbox) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
        if len(self._inbox) < end:
            return None
        payload = self._inbox[_LENGTH.size : end]
        del self._inbox[:end]
        return payload

"""The frames between a TCPStore and its clients.

A frame is a length, a command and a list of (key, value or absent) entries. Each request
but GOODBYE gets one REPLY, in order; a new request ends a pending WATCH.
"""

import struct
from enum import IntEnum

from gbdist.distributed.stores.base import Entries

MAX_FRAME = 16 << 20

_HEADER = struct.Struct("!IB")  # The length of the entries, and the command.
_ENTRY = struct.Struct("!Hi")  # The lengths of a key and of its value; -1 if absent.


class Command(IntEnum):
    UPDATE = 1
    READ = 2
    WATCH = 3
    SET_ON_DEATH = 4
    GOODBYE = 5
    REPLY = 6


def encode_frame(command: Command, entries: Entries) -> bytes:
    parts = []
    for key, value in entries.items():
        name = key.encode()
        parts += [_ENTRY.pack(len(name), -1 if value is None else len(value)), name, value or b""]
    size = sum(map(len, parts))
    if size > MAX_FRAME:
        raise ValueError(f"a frame of {size} bytes is over the limit of {MAX_FRAME}")
    return b"".join([_HEADER.pack(size, command), *parts])


def take_frame(buffer: bytearray) -> tuple[Command, Entries] | None:
    """Remove and return the first frame if it is whole; raise ValueError if it is malformed."""
    if len(buffer) < _HEADER.size:
        return None
    size, code = _HEADER.unpack_from(buffer)
    command = Command(code)
    if size > MAX_FRAME:
        raise ValueError(f"a frame of {size} bytes is over the limit of {MAX_FRAME}")
    if len(buffer) < _HEADER.size + size:
        return None
    body = bytes(buffer[_HEADER.size : _HEADER.size + size])
    del buffer[: _HEADER.size + size]
    entries = {}
    position = 0
    while position < size:
        if position + _ENTRY.size > size:
            raise ValueError("truncated entry")
        key_size, value_size = _ENTRY.unpack_from(body, position)
        key_start = position + _ENTRY.size
        value_start = key_start + key_size
        position = value_start + max(value_size, 0)
        if position > size or value_size < -1:
            raise ValueError("an entry overruns its frame")
        key = body[key_start:value_start].decode()
        entries[key] = None if value_size < 0 else body[value_start:position]
    return command, entries

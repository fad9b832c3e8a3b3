"""Control messages: what ranks tell each other beside the data, such as why they are leaving.

A message is a short JSON object behind a header. Zero bytes between messages are heartbeats.
"""

import json
import struct
from typing import Any

from gbdist.distributed.errors import DistributedError, decode_error, encode_error

MAX_MESSAGE = 1 << 14

_HEADER = struct.Struct("!BI")  # 1, to differ from a heartbeat, and the length.

Message = dict[str, Any]


def encode_message(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _HEADER.pack(1, len(body)) + body


def take_message(buffer: bytearray) -> Message | None:
    """Remove and return the first message if it is whole; raise ValueError if it is malformed."""
    del buffer[: len(buffer) - len(buffer.lstrip(b"\0"))]
    if len(buffer) < _HEADER.size:
        return None
    marker, size = _HEADER.unpack_from(buffer)
    end = _HEADER.size + size
    if marker != 1 or end > MAX_MESSAGE:
        raise ValueError("malformed control frame")
    if len(buffer) < end:
        return None
    body = bytes(buffer[_HEADER.size : end])
    del buffer[:end]
    try:
        message = json.loads(body)
    except RecursionError:
        message = None
    if not isinstance(message, dict):
        raise ValueError("malformed message")
    return message


def farewell(error: DistributedError | None, collectives: int) -> Message:
    """A rank's last message: the group's failure, or the number of collectives that it made."""
    return {"goodbye": collectives} if error is None else {"error": encode_error(error)}


def read_farewell(message: Message | None) -> DistributedError | int:
    """Return the group's failure, or after how many collectives the sender closed cleanly."""
    match message:
        case {"error": record}:
            return decode_error(record)
        case {"goodbye": int(collectives)}:
            return collectives
    raise ValueError("unknown message")

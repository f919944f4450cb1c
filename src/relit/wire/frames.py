"""The unit of every connection: two lengths, a JSON message, and a body of raw bytes.

Only a rank or the client ever unpickles a body. Agents pass bodies on unread.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any

#: Raised with every change that an older client or agent could misread.
PROTOCOL = 1

MAX_MESSAGE_BYTES = 64 << 20
#: For one call's arguments, and for one rank's result.
MAX_PAYLOAD_BYTES = 4 << 30
#: A body can hold the results of many ranks.
MAX_BODY_BYTES = 64 << 30
#: A frame up to this size is copied into one piece, to be sent with one system call.
SMALL_FRAME_BYTES = 64 << 10

LENGTHS = struct.Struct("<IQ")
_ALIGNMENT = 64

Message = dict[str, Any]
Buffer = bytes | bytearray | memoryview
#: A body to send, in pieces. Every piece is a flat run of bytes.
Chunks = Sequence[Buffer]

EMPTY = memoryview(b"")

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode


class WireError(ConnectionError):
    """The other side sent something that is not a frame."""


def size_of(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def encode(message: Message, body: Chunks = ()) -> list[Buffer]:
    text = _to_json(message).encode()
    size = size_of(body)
    head = LENGTHS.pack(len(text), size) + text
    return [b"".join((head, *body))] if size <= SMALL_FRAME_BYTES else [head, *body]


def read_lengths(data: Buffer, offset: int = 0) -> tuple[int, int]:
    message_size, body_size = LENGTHS.unpack_from(data, offset)
    if message_size > MAX_MESSAGE_BYTES or body_size > MAX_BODY_BYTES:
        raise WireError(f"A frame of {message_size} + {body_size} bytes is past the limit.")
    return message_size, body_size


def decode(data: Buffer) -> Message:
    try:
        message, end = _from_json(text := str(data, "utf-8"))
    except (ValueError, RecursionError) as error:
        raise WireError(f"A frame's message is not JSON: {error}") from None
    if end != len(text):
        raise WireError("A frame's message goes on after its JSON.")
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise WireError("A frame's message has no type.")
    if message["type"] == "answer" and not isinstance(message.get("to", ""), int | None):
        raise WireError("An answer does not say what it answers.")
    return message


def join(parts: Sequence[Chunks]) -> list[Buffer]:
    """Several bodies as one. Each starts at an aligned offset, so arrays can be used where they lie."""
    sizes = [size_of(part) for part in parts]
    table = struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes)
    chunks: list[Buffer] = [table, bytes(-len(table) % _ALIGNMENT)]
    for part, size in zip(parts, sizes, strict=True):
        chunks += part
        chunks.append(bytes(-size % _ALIGNMENT))
    return chunks


def split(body: memoryview) -> list[memoryview]:
    """The bodies that `join` put together, without a copy."""
    try:
        (count,) = struct.unpack_from("<Q", body)
        sizes = struct.unpack_from(f"<{count}Q", body, 8)
    except struct.error as error:
        raise WireError(f"A body's table of parts is cut short: {error}") from None
    parts, offset = [], 8 * (count + 1)
    for size in sizes:
        offset += -offset % _ALIGNMENT
        parts.append(body[offset : offset + size])
        offset += size
    if offset > len(body):
        raise WireError("A body is shorter than its table of parts says.")
    return parts

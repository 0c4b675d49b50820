"""The messages between the plugin and the runner. preload/extension/runner.c is the other end."""

import socket
import struct
from dataclasses import dataclass
from enum import IntEnum

MAX_MESSAGE_SIZE = 96 << 10
MAX_STATE_SIZE = 32 << 10

_PART_COUNT = 4
_HEADER = struct.Struct(f"={2 + _PART_COUNT}I")


class Kind(IntEnum):
    RUN = 1  # to the runner: command, persistent state, volatile state, the trace's header
    RESULT = 2  # to the runner: the response to a CALL
    CALL = 3  # to the plugin: a command for libtpms
    DONE = 4  # to the plugin: response, persistent state, volatile state, counts of ops
    FAILED = 5  # to the plugin: a line for swtpm's log
    ACCOUNT = 6  # to a runner that is root, first of all: swtpm's uid, gid and other groups


@dataclass(frozen=True)
class Message:
    """`serial` numbers the guest's command, so that a late answer is not taken for the next."""

    kind: int
    serial: int
    parts: list[bytes]


def send(channel: socket.socket, kind: Kind, serial: int, *parts: bytes) -> None:
    sizes = [*map(len, parts), *[0] * (_PART_COUNT - len(parts))]
    channel.send(_HEADER.pack(kind, serial, *sizes) + b"".join(parts))


def receive(channel: socket.socket, flags: int = 0) -> Message:
    """Return the next message, or raise ConnectionError once swtpm has ended."""
    data = channel.recv(MAX_MESSAGE_SIZE, flags)
    if not data:
        raise ConnectionResetError
    kind, serial, *sizes = _HEADER.unpack_from(data)
    parts, offset = [], _HEADER.size
    for size in sizes:
        parts.append(data[offset : offset + size])
        offset += size
    return Message(kind, serial, parts)

"""Swaps as Linux's /dev/tpmrm0 does (drivers/char/tpm/tpm2-space.c, as of 6.1).

Around every command, all of the descriptor's objects and sessions are loaded, and then saved.
"""

import errno
import socket
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from swtpm_timing.profiles.abilities import CODE_BITS
from swtpm_timing.tpm import capabilities
from swtpm_timing.tpm.connection import HEADER_SIZE, Connection, code_of, read_response
from swtpm_timing.tpm.tpm2 import CAPABILITY_HANDLES, TAG_NO_SESSIONS, Code, Tpm2
from swtpm_timing.tpm.wire import Reader, frame, u32

MAX_MESSAGE_SIZE = 4096

_SLOTS = 3  # for objects, and as many for sessions
_TRANSIENT, _SESSIONS = 0x80, (0x02, 0x03)
_FIRST_VIRTUAL = 0x80FFFFFF
_RETURNS_HANDLE = 1 << 28
_RC_TESTING, _RC_RETRY, _RC_REFERENCE_H0, _RC_HANDLE = 0x90A, 0x922, 0x910, 0x1CB
_NO_SUCH_COMMAND = frame(TAG_NO_SESSIONS, 0xB0143)  # in the resource manager's layer
_RETRY_PAUSES_S = (0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)
_SELF_TEST = 0x143


@dataclass
class Saved:
    """An object or a session. An object's `handle` holds only while it is loaded."""

    handle: int
    context: bytes = b""


@dataclass
class Space:
    """What one descriptor holds, each in its slot."""

    objects: dict[int, Saved] = field(default_factory=dict)
    sessions: dict[int, Saved] = field(default_factory=dict)


class Bus(Connection):
    """Connects to swtpm for a command, and stays until `close`.

    swtpm serves one client at a time, so others can use its socket only in between.
    """

    def __init__(self, data_socket: Path) -> None:
        self._path = str(data_socket)
        self.socket = socket.socket(socket.AF_UNIX)
        self._is_connected = False

    def _exchange(self, request: bytes) -> bytes:
        if not self._is_connected:
            self.socket.connect(self._path)
            self._is_connected = True
        self.socket.sendall(request)
        return read_response(self.socket.recv, "swtpm has ended")

    def close(self) -> None:
        """The next socket is made at once, in case descriptors run out later."""
        if self._is_connected:
            self.socket.close()
            self._is_connected = False
            self.socket = socket.socket(socket.AF_UNIX)

    def end(self) -> None:
        self.socket.close()


class ResourceManager:
    """`OSError` stands for the error with which the kernel would fail a write."""

    def __init__(self, bus: Connection, tpm_version: str) -> None:
        """Ask the TPM for its commands, as Linux does while it boots."""
        self._bus = bus
        with closing(bus):
            words = capabilities.command_attributes(Tpm2(bus)) if tpm_version == "2.0" else []
        self._attributes = {word & CODE_BITS: word for word in words}
        # These two have a handle among their parameters, which must be mapped too.
        self._attributes |= dict.fromkeys((Code.ContextSave, Code.FlushContext), 1 << 25)

    def transmit(self, space: Space | None, request: bytes) -> bytes:
        """Send a command as /dev/tpmrm0 does or, without a space, as /dev/tpm0 does."""
        with closing(self._bus):
            return self._send_in(space, request) if space else self._send(request)

    def close(self, space: Space) -> None:
        with closing(self._bus):
            self._flush(*space.sessions.values())

    def _send(self, request: bytes) -> bytes:
        """Repeat the command while the TPM is busy."""
        size = int.from_bytes(request[2:6])
        if not HEADER_SIZE <= size <= len(request) <= MAX_MESSAGE_SIZE:
            raise OSError(errno.EINVAL, "the command's size is wrong")
        busy = (_RC_RETRY,) if code_of(request) == _SELF_TEST else (_RC_RETRY, _RC_TESTING)
        for pause_s in _RETRY_PAUSES_S:
            if code_of(response := self._bus.transmit(request[:size])) not in busy:
                return response
            time.sleep(pause_s)
        return self._bus.transmit(request[:size])

    def _send_in(self, space: Space, request: bytes) -> bytes:
        if len(request) < HEADER_SIZE:
            raise OSError(errno.EINVAL, "the command has no header")
        if (attributes := self._attributes.get(code_of(request))) is None:
            return _NO_SUCH_COMMAND
        end = HEADER_SIZE + 4 * (attributes >> 25 & 7)
        if len(request) < end:
            raise OSError(errno.EINVAL, "the command lacks a handle")
        # The descriptor keeps what it had, unless all goes well.
        loaded = Space()
        try:
            self._load(space, loaded)
            handles = (request[at : at + 4] for at in range(HEADER_SIZE, end, 4))
            mapped = b"".join(_physical(loaded, handle) for handle in handles)
            response = self._send(request[:HEADER_SIZE] + mapped + request[end:])
            if code_of(response) == 0 and attributes & _RETURNS_HANDLE:
                response = self._take_handle(loaded, response)
            if code_of(response) == 0 and code_of(request) == Code.GetCapability:
                response = _with_virtual_handles(loaded, response)
            space.objects, space.sessions = self._save(loaded.objects), self._save(loaded.sessions)
        except OSError:
            self._flush(*loaded.objects.values(), *(space.sessions | loaded.sessions).values())
            raise
        return response

    def _call(self, code: int, body: bytes) -> tuple[int, bytes]:
        response = self._send(frame(TAG_NO_SESSIONS, code, body))
        return code_of(response), response[HEADER_SIZE:]

    def _flush(self, *all_loaded: Saved) -> None:
        for one in all_loaded:
            self._call(Code.FlushContext, u32(one.handle))

    def _load(self, space: Space, loaded: Space) -> None:
        for source, target in ((space.objects, loaded.objects), (space.sessions, loaded.sessions)):
            for slot, saved in sorted(source.items()):
                rc, handle = self._call(Code.ContextLoad, saved.context)
                if rc == 0:
                    target[slot] = Saved(int.from_bytes(handle))
                elif source is space.objects or rc not in (_RC_HANDLE, _RC_REFERENCE_H0):
                    raise OSError(errno.EFAULT, "a context could not be loaded")

    def _save(self, loaded: dict[int, Saved]) -> dict[int, Saved]:
        """What the command has flushed or saved itself is forgotten."""
        kept = {}
        for slot, one in sorted(loaded.items()):
            rc, context = self._call(Code.ContextSave, u32(one.handle))
            if rc == 0:
                kept[slot] = Saved(one.handle, context)
                if one.handle >> 24 == _TRANSIENT:
                    self._flush(loaded.pop(slot))
            elif rc != _RC_REFERENCE_H0:
                raise OSError(errno.EFAULT, "a context could not be saved")
        return kept

    def _take_handle(self, loaded: Space, response: bytes) -> bytes:
        new = Saved(int.from_bytes(response[HEADER_SIZE : HEADER_SIZE + 4]))
        slots = loaded.sessions if new.handle >> 24 in _SESSIONS else loaded.objects
        slot = min(set(range(_SLOTS)) - slots.keys(), default=None)
        if slot is None:
            self._flush(new)
            raise OSError(errno.ENOMEM, "the descriptor has no free slot")
        slots[slot] = new
        handle = new.handle if slots is loaded.sessions else _FIRST_VIRTUAL - slot
        return response[:HEADER_SIZE] + u32(handle) + response[HEADER_SIZE + 4 :]


def _physical(loaded: Space, handle: bytes) -> bytes:
    if handle[0] != _TRANSIENT:
        return handle
    if not (found := loaded.objects.get(_FIRST_VIRTUAL - int.from_bytes(handle))):
        raise OSError(errno.EINVAL, "the handle is not this descriptor's")
    return u32(found.handle)


def _with_virtual_handles(loaded: Space, response: bytes) -> bytes:
    """A list of handles shows only the descriptor's own objects."""
    reply = Reader(response[HEADER_SIZE:])
    front = reply.take(5)
    if int.from_bytes(response[:2]) != TAG_NO_SESSIONS or front[1:] != u32(CAPABILITY_HANDLES):
        return response
    virtual = {one.handle: _FIRST_VIRTUAL - slot for slot, one in loaded.objects.items()}
    listed = [reply.number(4) for _ in range(reply.number(4))]
    own = [virtual.get(one, one) for one in listed if one >> 24 != _TRANSIENT or one in virtual]
    return frame(TAG_NO_SESSIONS, 0, front + u32(len(own)) + b"".join(map(u32, own)))


class Descriptor(Connection):
    """An open /dev/tpmrm0, or /dev/tpm0."""

    def __init__(self, manager: ResourceManager, *, is_managed: bool) -> None:
        self._manager, self._space = manager, Space() if is_managed else None

    def _exchange(self, request: bytes) -> bytes:
        return self._manager.transmit(self._space, request)

    def close(self) -> None:
        if self._space:
            self._manager.close(self._space)

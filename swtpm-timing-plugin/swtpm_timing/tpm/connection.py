"""Sends commands to a TPM, and times them as its client sees them."""

import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from swtpm_timing.errors import Error

HEADER_SIZE = 10
MAX_RESPONSE_SIZE = 8192

_RETRIES = 2
_T = TypeVar("_T")


class DriverError(Error):
    """The driver reported an error in place of a response. The TPM may have run the command."""


class TimedOutError(DriverError):
    """The driver stopped waiting for the TPM."""


def retried(action: Callable[[], _T]) -> _T:
    """Call `action`, and again after a driver's error, but not after a time-out: those are long."""
    for _ in range(_RETRIES):
        try:
            return action()
        except TimedOutError:
            raise
        except DriverError:
            continue
    return action()


class Connection(ABC):
    """A way to a TPM. `last_ms` is how long the latest command took, from send to receipt."""

    last_ms = 0.0

    def transmit(self, request: bytes) -> bytes:
        start_ns = time.perf_counter_ns()
        response = self._exchange(request)
        self.last_ms = (time.perf_counter_ns() - start_ns) / 1e6
        return response

    @abstractmethod
    def _exchange(self, request: bytes) -> bytes: ...

    @abstractmethod
    def close(self) -> None: ...


def read_response(read: Callable[[int], bytes], if_ended: str) -> bytes:
    response = b""
    while len(response) < max(HEADER_SIZE, int.from_bytes(response[2:6])):
        if len(response) >= HEADER_SIZE and int.from_bytes(response[2:6]) > MAX_RESPONSE_SIZE:
            raise Error("what answered is not a TPM")
        part = read(MAX_RESPONSE_SIZE)
        if not part:
            raise Error(if_ended)
        response += part
    return response


class SocketConnection(Connection):
    """swtpm's data channel, on a Unix socket."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise

    def _exchange(self, request: bytes) -> bytes:
        self.socket.sendall(request)
        return self.receive()

    def receive(self) -> bytes:
        return read_response(self.socket.recv, "swtpm closed its socket in the middle of a command")

    def close(self) -> None:
        self.socket.close()


def code_of(message: bytes) -> int:
    """Return a request's command code, or a response's return code."""
    return int.from_bytes(message[6:HEADER_SIZE])


class Relay(Connection):
    """Passes commands on. What a subclass does around them is kept out of their time."""

    def __init__(self, inner: Connection) -> None:
        self.inner = inner

    def transmit(self, request: bytes) -> bytes:
        return self._exchange(request)

    def _exchange(self, request: bytes) -> bytes:
        response = self.inner.transmit(request)
        self.last_ms = self.inner.last_ms
        return response

    def close(self) -> None:
        self.inner.close()


@dataclass(frozen=True)
class Exchange:
    number: int
    time_ms: float
    rc: int


class Recorder(Relay):
    """Remembers the latest exchange of each command code. The first of all is number 0."""

    def __init__(self, inner: Connection) -> None:
        super().__init__(inner)
        self.count = 0
        self.latest: dict[int, Exchange] = {}

    def _exchange(self, request: bytes) -> bytes:
        response = super()._exchange(request)
        self.latest[code_of(request)] = Exchange(self.count, self.last_ms, code_of(response))
        self.count += 1
        return response

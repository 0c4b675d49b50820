"""The numbers, buffers and framing that both TPM versions share."""

import time

from swtpm_timing.errors import Error
from swtpm_timing.tpm.connection import HEADER_SIZE, Connection

DEBUG_PCR = 16

# TPM_RETRY and TPM_DOING_SELFTEST; TPM_RC_YIELDED, TPM_RC_TESTING, TPM_RC_NV_RATE and TPM_RC_RETRY.
BUSY = (0x800, 0x802, 0x908, 0x90A, 0x920, 0x922)
_PAUSES_S = (0, 0.02, 0.1, 0.5, 2, 5)


class TpmError(Error):
    """The TPM answered a command with an error code."""

    def __init__(self, code: int, rc: int) -> None:
        super().__init__(f"the TPM answered command {code:#x} with error {rc:#x}")
        self.rc = rc


def u8(value: int) -> bytes:
    return value.to_bytes(1)


def u16(value: int) -> bytes:
    return value.to_bytes(2)


def u32(value: int) -> bytes:
    return value.to_bytes(4)


def frame(tag: int, code: int, body: bytes = b"") -> bytes:
    return u16(tag) + u32(HEADER_SIZE + len(body)) + u32(code) + body


class Reader:
    """Takes fields off the front of a response."""

    def __init__(self, data: bytes) -> None:
        self.rest = data

    def take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise Error("the TPM's response is shorter than it should be")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def sized(self, size_of_size: int) -> bytes:
        return self.take(self.number(size_of_size))


class Fields(Reader):
    """Reads a structure that a guest sent. What is wrong with it raises ValueError."""

    def take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise ValueError("it is cut short")
        return super().take(size)

    def expect(self, wanted: bytes, otherwise: str) -> None:
        if self.take(len(wanted)) != wanted:
            raise ValueError(otherwise)

    def end(self) -> None:
        if self.rest:
            raise ValueError("it has bytes left over")


def call(connection: Connection, tag: int, code: int, body: bytes = b"") -> Reader:
    """Send a command and return what follows the header of its response, if it succeeded."""
    response = Reader(connection.transmit(frame(tag, code, body)))
    response.take(6)
    if rc := response.number(4):
        raise TpmError(code, rc)
    return response


def insist(connection: Connection, tag: int, code: int, body: bytes = b"") -> Reader:
    """The same, but a TPM that is busy is asked again, for some seconds."""
    for pause_s in _PAUSES_S:
        try:
            return call(connection, tag, code, body)
        except TpmError as error:
            if error.rc not in BUSY:
                raise
            time.sleep(pause_s)
    return call(connection, tag, code, body)

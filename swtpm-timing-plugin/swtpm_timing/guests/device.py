"""A guest's /dev/tpm0, for code on the host that speaks the TPM's own protocol."""

import os
import select
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest
from swtpm_timing.tpm.connection import Connection, read_response

# The device takes a command in one write, and a pipe may deliver it in pieces.
_RELAY = """
import os, sys
tpm = os.open("/dev/tpm0", os.O_RDWR)
os.write(1, b"!")
while head := sys.stdin.buffer.read(6):
    os.write(tpm, head + sys.stdin.buffer.read(int.from_bytes(head[2:], "big") - 6))
    os.write(1, os.read(tpm, 4096))
"""


class _Device(Connection):
    def __init__(self, process: "subprocess.Popen[bytes]", timeout_s: float) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._in, self._out, self._errors = process.stdin, process.stdout, process.stderr
        self._timeout_s = timeout_s
        self._read(1)  # the relay has started

    def _read(self, most: int) -> bytes:
        if not select.select([self._out], [], [], self._timeout_s)[0]:
            raise Error(f"the guest's TPM did not answer within {self._timeout_s:g} s")
        if data := os.read(self._out.fileno(), most):
            return data
        cause = tail(self._errors.read().decode(errors="replace"))
        raise Error(f"the guest lost its TPM\n{cause}".strip())

    def _exchange(self, request: bytes) -> bytes:
        self._in.write(request)
        self._in.flush()
        return read_response(self._read, "the guest lost its TPM")

    def close(self) -> None:
        self._in.close()


@contextmanager
def opened(guest: Guest) -> Iterator[Connection]:
    """Open the device, which has one user at a time: tcsd is stopped, and stays so."""
    command = f"systemctl stop tcsd && exec python3 -I -S -c {shlex.quote(_RELAY)}"
    with guest.spawn(command) as process:
        device = _Device(process, guest.timeout_s)
        yield device
        device.close()
        process.wait(guest.timeout_s)

"""Netstrings over TCP, which both Kamailio's evapi and baresip's ctrl_tcp speak."""

import socket

from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest

MAX_DIGITS = 5  # of a message's length


class Channel:
    """A connection to `program` in a guest. No message is awaited past the guest's time-out."""

    def __init__(self, guest: Guest, port: int, program: str) -> None:
        self._program = program
        self._timeout_s = guest.timeout_s
        self._socket = socket.create_connection(("127.0.0.1", guest.port(port)), guest.timeout_s)
        self._incoming = self._socket.makefile("rb")

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()

    def send(self, message: str) -> None:
        data = message.encode()
        self._socket.sendall(b"%d:%s," % (len(data), data))

    def receive(self) -> str:
        digits = b""
        while (byte := self._read(1)) != b":" or not digits:
            digits += byte
            if not byte.isdigit() or len(digits) > MAX_DIGITS:
                raise Error(f"{self._program} sent something other than a netstring")
        return self._read(int(digits) + len(","))[:-1].decode(errors="replace")

    def _read(self, count: int) -> bytes:
        try:
            data = self._incoming.read(count)
        except TimeoutError:
            raise Error(f"{self._program} said nothing for {self._timeout_s:g} s") from None
        if len(data) < count:
            raise Error(f"{self._program} closed its control connection")
        return data

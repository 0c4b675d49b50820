"""TLS 1.3 connections that know their channel binding. Python's `ssl` has no exporter."""

import io
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from OpenSSL import SSL, crypto

from swtpm_timing.errors import Error


def client_context(certificate_pem: bytes) -> SSL.Context:
    """Trust one server's certificate."""
    context = SSL.Context(SSL.TLS_CLIENT_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_verify(SSL.VERIFY_PEER)
    store = context.get_cert_store()
    assert store
    store.add_cert(crypto.load_certificate(crypto.FILETYPE_PEM, certificate_pem))
    return context


class Channel:
    """An established connection, with as much of a socket as `http.client` needs."""

    def __init__(self, connection: SSL.Connection) -> None:
        self._connection = connection
        # RFC 9266: both ends derive it from this connection's secrets, and nobody else can.
        self.binding = connection.export_keying_material(b"EXPORTER-Channel-Binding", 32, b"")

    def sendall(self, data: bytes) -> None:
        self._connection.sendall(data)

    def makefile(self, _mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self._connection))

    def close(self) -> None:
        """`channel` closes the socket."""


class _Incoming(io.RawIOBase):
    def __init__(self, connection: SSL.Connection) -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._connection.recv_into(buffer)
        except SSL.ZeroReturnError:
            return 0


@contextmanager
def channel(
    context: SSL.Context, tcp: socket.socket, timeout_s: float, *, server: bool = False
) -> Iterator[Channel]:
    """Shake hands on a connected socket."""
    with tcp:
        # pyOpenSSL needs a blocking socket, so the kernel enforces the time-out.
        tcp.setblocking(True)
        limit = struct.pack("ll", *divmod(round(timeout_s * 1e6), 10**6))
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection = SSL.Connection(context, tcp)
        if server:
            connection.set_accept_state()
        else:
            connection.set_connect_state()
        try:
            connection.do_handshake()
            yield Channel(connection)
        except SSL.WantReadError:
            raise Error(f"the other end of TLS was silent for {timeout_s:g} s") from None
        except SSL.Error as error:
            raise Error(f"TLS failed: {error}") from None
        finally:
            with suppress(SSL.Error):
                connection.shutdown()

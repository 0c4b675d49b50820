"""The browser's part: it sends a nonce, and nothing else until the answer has been verified."""

import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

import msgspec
from OpenSSL import SSL

from swtpm_timing import attestation
from swtpm_timing.errors import Error, Refused

from . import tls

_MAX_BODY_BYTES = 1 << 16

# QEMU's forwarded port has a backlog of one. A client that found it full would lose a second.
_ONE_HANDSHAKE_AT_A_TIME = threading.Lock()


class Evidence(msgspec.Struct, frozen=True):
    """The server's answer. `nonce` and `binding`, in hex, are what it says that it quoted."""

    certificate: bytes
    nonce: str
    binding: str
    quote: str


@dataclass(frozen=True)
class Policy:
    """What a client wants proved."""

    verifier: attestation.Verifier
    known_good: Mapping[int, bytes]

    def check(self, evidence: Evidence, nonce: bytes, binding: bytes) -> None:
        # The server's claims only choose the message. The quote is checked by our own values.
        if evidence.nonce != nonce.hex():
            raise Refused("the quote is a replay: it answers another nonce")
        if evidence.binding != binding.hex():
            raise Refused("the quote is bound to another TLS connection")
        quote = attestation.Quote.parse(evidence.quote.encode())
        self.verifier.check_quote(quote, evidence.certificate, nonce + binding, self.known_good)


class Session:
    """HTTP on one TLS connection. It never opens another, which no quote would cover."""

    def __init__(self, channel: tls.Channel) -> None:
        self.binding = channel.binding
        self._http = HTTPConnection("ssl-attestation")
        self._http.sock, self._http.auto_open = channel, False

    def get(self, path: str) -> bytes:
        try:
            self._http.request("GET", path)
            with self._http.getresponse() as response:
                body = response.read(_MAX_BODY_BYTES + 1)
        except (HTTPException, OSError) as error:
            raise Error(f"the server gave no answer in HTTP: {error!r}") from None
        if response.status != 200:
            raise Error(f"the server answered {path} with status {response.status}")
        if len(body) > _MAX_BODY_BYTES:
            raise Error(f"the server answered {path} with more than {_MAX_BODY_BYTES} bytes")
        return body

    def evidence(self, nonce: bytes) -> Evidence:
        try:
            return msgspec.json.decode(self.get(f"/attestation?nonce={nonce.hex()}"), type=Evidence)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise Refused(f"the evidence is malformed: {error}") from None


@dataclass(frozen=True)
class Visit:
    """`handshake_ms` is from the start of connecting until application data may be sent."""

    handshake_ms: float
    page: bytes


@dataclass(frozen=True)
class Site:
    """A server behind a port on 127.0.0.1."""

    port: int
    context: SSL.Context
    timeout_s: float

    @contextmanager
    def connect(self) -> Iterator[Session]:
        with ExitStack() as stack:
            with _ONE_HANDSHAKE_AT_A_TIME:
                tcp = socket.create_connection(("127.0.0.1", self.port), self.timeout_s)
                channel = stack.enter_context(tls.channel(self.context, tcp, self.timeout_s))
            yield Session(channel)

    def visit(self, policy: Policy | None) -> Visit:
        """Fetch the page on a new connection. Without a policy, the certificate is enough."""
        start = time.monotonic()
        with self.connect() as session:
            if policy:
                nonce = os.urandom(32)
                policy.check(session.evidence(nonce), nonce, session.binding)
            handshake_ms = (time.monotonic() - start) * 1000
            return Visit(handshake_ms, session.get("/index.html"))

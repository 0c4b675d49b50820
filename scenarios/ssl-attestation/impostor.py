"""A server on the host that has stolen the site's TLS key, but not its TPM."""

import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.client import parse_headers

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL

from swtpm_timing.errors import Error

from . import tls
from .client import Evidence, Site

# Takes the client's nonce, and the binding of the client's connection.
Trick = Callable[[bytes, bytes], Evidence]


class Impostor:
    def __init__(self, site: Site, certificate_pem: bytes, key_pem: bytes) -> None:
        self._site = site
        key = load_pem_private_key(key_pem, None)
        assert isinstance(key, rsa.RSAPrivateKey)
        self._context = SSL.Context(SSL.TLS_SERVER_METHOD)
        self._context.use_certificate(x509.load_pem_x509_certificate(certificate_pem))
        self._context.use_privatekey(key)

    def relay(self, nonce: bytes, _binding: bytes = b"") -> Evidence:
        """Have the real server answer the nonce, on a connection of the impostor's own."""
        with self._site.connect() as session:
            return session.evidence(nonce)

    def relay_and_lie(self, nonce: bytes, binding: bytes) -> Evidence:
        """Relay, and say that the quote is for the client's connection."""
        return msgspec.structs.replace(self.relay(nonce), binding=binding.hex())

    @contextmanager
    def serving(self, trick: Trick) -> Iterator[Site]:
        """Take one connection. It is an error if the client goes on to send application data."""
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
            listener.settimeout(self._site.timeout_s)
            served = pool.submit(self._serve, listener, trick)
            try:
                yield replace(self._site, port=listener.getsockname()[1])
            finally:
                served.result()

    def _serve(self, listener: socket.socket, trick: Trick) -> None:
        tcp = listener.accept()[0]
        with tls.channel(self._context, tcp, self._site.timeout_s, server=True) as channel:
            incoming = channel.makefile()
            asked = re.match(rb"GET /attestation\?nonce=([0-9a-f]+) ", incoming.readline())
            if asked:
                parse_headers(incoming)
                body = msgspec.json.encode(trick(bytes.fromhex(asked[1].decode()), channel.binding))
                channel.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
            if not asked or incoming.read(1):
                raise Error("the client sent application data to an impostor")

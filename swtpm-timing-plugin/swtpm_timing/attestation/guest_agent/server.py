"""Answers requests one at a time, until its input ends.

usage: AGENT 1.2|2.0 [SOCKET]

A request is a line: a verb, then its arguments in hex, each after one space. The reply is `ok` and
the results in the same form, or `failed` and a reason. The first reply comes unasked.

Any process in the guest may connect to SOCKET and ask for one quote. It gets nothing else there:
a service that could reset a PCR could vouch for itself.
"""

import hashlib
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from . import Failed
from .trousers import Tpm12
from .tss2 import Tpm2

_PCRS = 24
_MAX_REQUEST_BYTES = 4096  # on the socket
_CLIENT_TIMEOUT_S = 10
_BACKLOG = 1024

_Verbs = Mapping[str, Callable[..., list[bytes] | None]]


class _Requests:
    """What is the same on both versions. A list of PCRs has one byte for each."""

    def __init__(self, tpm: Tpm12 | Tpm2) -> None:
        self._tpm = tpm
        self.public: _Verbs = {"quote": self._quote}
        self.all: _Verbs = {
            **self.public,
            "ek-certificate": tpm.ek_certificate,
            "create-identity": tpm.create_identity,
            "load-identity": tpm.load_identity,
            "activate": tpm.activate,
            "reset": lambda pcr: tpm.reset(*_pcrs(pcr)),
            "measure": self._measure,
            "create-key": tpm.create_key,
            "certify-key": lambda nonce: tpm.certify_key(self._digest(nonce)),
            "decrypt": tpm.decrypt,
        }

    def _digest(self, data: bytes) -> bytes:
        return hashlib.new(self._tpm.HASH, data).digest()

    def _quote(self, nonce: bytes, pcrs: bytes) -> list[bytes]:
        chosen = _pcrs(pcrs)
        attested, signature, values = self._tpm.quote(self._digest(nonce), chosen)
        return [attested, signature, bytes(chosen), *values]

    def _measure(self, pcr: bytes, path: bytes) -> list[bytes]:
        [index] = _pcrs(pcr)
        digest = self._digest(Path(os.fsdecode(path)).read_bytes())
        self._tpm.extend(index, digest)
        return [digest]


def _pcrs(indexes: bytes) -> list[int]:
    if not indexes or max(indexes) >= _PCRS:
        raise Failed(f"name at least one PCR, and only those from 0 to {_PCRS - 1}")
    return sorted(set(indexes))


def _answer(verbs: _Verbs, request: bytes) -> bytes:
    verb, *arguments = request.decode(errors="replace").rstrip("\r\n").split(" ")
    try:
        if verb not in verbs:
            raise Failed(f"the requests are: {', '.join(verbs)}")
        results = verbs[verb](*map(bytes.fromhex, arguments)) or []
    except (Failed, OSError, TypeError, ValueError) as error:
        return _failed(error)
    return " ".join(["ok", *map(bytes.hex, results)]).encode() + b"\n"


def _failed(error: Exception) -> bytes:
    return f"failed {' '.join(str(error).split())}\n".encode(errors="replace")


def _serve_client(listener: socket.socket, verbs: _Verbs) -> None:
    # One that hangs up or stays silent must not end the agent.
    with suppress(OSError), listener.accept()[0] as client, client.makefile("rb") as stream:
        client.settimeout(_CLIENT_TIMEOUT_S)
        request = stream.readline(_MAX_REQUEST_BYTES)
        if request.endswith(b"\n"):
            client.sendall(_answer(verbs, request))


def _serve(version: str, path: Path | None) -> None:
    with ExitStack() as stack:
        tpm = Tpm12() if version == "1.2" else Tpm2()
        stack.enter_context(closing(tpm))
        requests = _Requests(tpm)
        selector = selectors.SelectSelector()
        selector.register(sys.stdin, selectors.EVENT_READ)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        if path:
            listener.bind(str(path))
            stack.callback(path.unlink)
            path.chmod(0o666)
            listener.listen(_BACKLOG)
            selector.register(listener, selectors.EVENT_READ)
        _reply(b"ok\n")
        while True:
            for ready, _ in selector.select():
                if ready.fileobj is listener:
                    _serve_client(listener, requests.public)
                elif request := sys.stdin.buffer.readline():
                    _reply(_answer(requests.all, request))
                else:
                    return


def _reply(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the keys are unloaded
    try:
        _serve(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else None)
    except (Failed, OSError) as error:
        _reply(_failed(error))

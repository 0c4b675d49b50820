"""Answers requests one at a time, until its input ends.

usage: AGENT 1.2|2.0 [SOCKET]

A request is a line: a verb, then its arguments in hex, each after one space. The reply is `ok` and
the results in the same form, or `failed` and a reason. It sends one reply when it starts.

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
_Stamp = tuple[int, ...]


class _Requests:
    """What is the same on both versions. A list of PCRs has one byte for each."""

    def __init__(self, tpm: Tpm12 | Tpm2) -> None:
        self._tpm = tpm
        self._watched: dict[tuple[int, bytes], tuple[_Stamp, bytes]] = {}  # by PCR and path
        self.public: _Verbs = {"quote": self._quote}
        self.all: _Verbs = {
            **self.public,
            "ek-certificate": tpm.ek_certificate,
            "create-identity": tpm.create_identity,
            "load-identity": tpm.load_identity,
            "activate": tpm.activate,
            "reset": self._reset,
            "measure": self._measure,
            "measure-and-watch": self._measure_and_watch,
            "create-key": tpm.create_key,
            "certify-key": lambda nonce: tpm.certify_key(self._digest(nonce)),
            "decrypt": tpm.decrypt,
            "decrypt-to": self._decrypt_to,
        }

    def _digest(self, data: bytes) -> bytes:
        return hashlib.new(self._tpm.HASH, data).digest()

    def _file_digest(self, path: bytes) -> bytes:
        with Path(os.fsdecode(path)).open("rb") as file:
            return hashlib.file_digest(file, self._tpm.HASH).digest()

    def _quote(self, nonce: bytes, pcrs: bytes) -> list[bytes]:
        chosen = _pcrs(pcrs)
        self._measure_changes()
        attested, signature, values = self._tpm.quote(self._digest(nonce), chosen)
        return [attested, signature, bytes(chosen), *values]

    def _measure(self, pcr: bytes, path: bytes) -> list[bytes]:
        [index] = _pcrs(pcr)
        digest = self._file_digest(path)
        self._tpm.extend(index, digest)
        return [digest]

    def _measure_and_watch(self, pcr: bytes, path: bytes) -> list[bytes]:
        stamp = _stamp(path)
        [digest] = self._measure(pcr, path)
        self._watched[pcr[0], path] = stamp, digest
        return [digest]

    def _measure_changes(self) -> None:
        """As IMA does, read a file again only if its inode says that it may have changed."""
        for (pcr, path), (old_stamp, old_digest) in self._watched.items():
            if (stamp := _stamp(path)) != old_stamp:
                digest = self._file_digest(path) if stamp else bytes(len(old_digest))
                if digest != old_digest:
                    self._tpm.extend(pcr, digest)
                self._watched[pcr, path] = stamp, digest

    def _decrypt_to(self, ciphertext: bytes, path: bytes) -> None:
        [plaintext] = self._tpm.decrypt(ciphertext)
        target = Path(os.fsdecode(path))
        target.unlink(missing_ok=True)  # others may have it open
        with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(plaintext)

    def _reset(self, pcr: bytes) -> None:
        [index] = _pcrs(pcr)
        self._tpm.reset(index)
        self._watched = {key: seen for key, seen in self._watched.items() if key[0] != index}


def _stamp(path: bytes) -> _Stamp:
    try:
        status = Path(os.fsdecode(path)).stat()
    except FileNotFoundError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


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

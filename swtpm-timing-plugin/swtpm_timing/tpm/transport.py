"""One TPM 1.2 command in an exclusive, logged and signed transport session (part 3, 24)."""

import hashlib
import os
from dataclasses import astuple, dataclass

from swtpm_timing.tpm.connection import HEADER_SIZE, code_of
from swtpm_timing.tpm.tpm12 import (
    REPLY_SESSION_SIZE,
    TAG_NO_SESSIONS,
    Ordinal,
    Session,
    Tpm12,
    sized,
)
from swtpm_timing.tpm.wire import TpmError, call, frame, u16, u32

_TAG_ONE_SESSION = TAG_NO_SESSIONS + 1
_KH_TRANSPORT = 0x40000003  # in place of a key: the session's secret is sent as it is
_LOGGED_AND_EXCLUSIVE = u16(0x1E) + u32(2 | 4) + u32(7) + u16(1)  # TPM_TRANSPORT_PUBLIC
_TAG_SIGN_INFO, _TAG_LOG_IN, _TAG_LOG_OUT = 0x05, 0x10, 0x11
_LOCALITY_SIZE, _TICKS_SIZE, _NONCE_SIZE = 4, 32, 20


@dataclass(frozen=True)
class Log:
    """What a verifier needs, beside the command, to work out what the TPM signed."""

    secret: bytes
    opened: bytes  # locality, TPM_CURRENT_TICKS and nonce, as TPM_EstablishTransport gave them
    executed: bytes  # the tick count and locality of TPM_ExecuteTransport
    output: bytes  # the parameters of the command's response
    closed: bytes  # locality and TPM_CURRENT_TICKS of TPM_ReleaseTransportSigned
    signature: bytes

    @property
    def size(self) -> int:
        return sum(map(len, astuple(self)))

    def signed_message(self, ordinal: int, parameters: bytes, anti_replay: bytes) -> bytes:
        """Return the TPM_SIGN_INFO of a session in which just this command ran, and succeeded."""
        locality, ticks = self.opened[:4], self.opened[4 : 4 + _TICKS_SIZE]
        later_ticks = ticks[:2] + self.executed[:8] + ticks[10:]
        digest = bytes(20)
        for entry in (
            _log_in(u32(Ordinal.ESTABLISH_TRANSPORT) + _LOGGED_AND_EXCLUSIVE + sized(self.secret)),
            _log_out(ticks, u32(0) + u32(Ordinal.ESTABLISH_TRANSPORT) + self.opened, locality),
            _log_in(u32(ordinal) + parameters),
            _log_out(later_ticks, u32(0) + u32(ordinal) + self.output, self.executed[8:]),
            _log_out(
                self.closed[4:],
                u32(Ordinal.RELEASE_TRANSPORT_SIGNED) + anti_replay,
                self.closed[:4],
            ),
        ):
            digest = _sha1(digest + entry)
        return u16(_TAG_SIGN_INFO) + b"TRAN" + anti_replay + sized(digest)


def run_logged(
    tpm: Tpm12,
    ordinal: int,
    parameters: bytes,
    authorization: Session | None,
    signing_key: int,
    anti_replay: bytes,
) -> Log:
    """Run a command that has no handles, and have a key that needs no authorisation sign for it."""
    secret = os.urandom(20)
    reply = tpm.call(
        Ordinal.ESTABLISH_TRANSPORT, _LOGGED_AND_EXCLUSIVE + sized(secret), [_KH_TRANSPORT]
    )
    handle, opened = reply.number(4), reply.rest

    inner_digest = _sha1(u32(ordinal) + parameters)
    trailer = authorization.authorize(inner_digest) if authorization else b""
    inner = frame(_TAG_ONE_SESSION if trailer else TAG_NO_SESSIONS, ordinal, parameters + trailer)
    session = Session(handle, opened[-_NONCE_SIZE:], secret, os.urandom(_NONCE_SIZE))
    proof = session.authorize(
        _sha1(u32(Ordinal.EXECUTE_TRANSPORT) + u32(len(inner)) + inner_digest), keep=True
    )
    reply = call(tpm.connection, _TAG_ONE_SESSION, Ordinal.EXECUTE_TRANSPORT, sized(inner) + proof)
    executed, response = reply.take(8 + _LOCALITY_SIZE), reply.sized(4)
    if code_of(response):
        raise TpmError(ordinal, code_of(response))
    output = response[HEADER_SIZE : -REPLY_SESSION_SIZE if trailer else None]

    session = Session(handle, reply.take(_NONCE_SIZE), secret, os.urandom(_NONCE_SIZE))
    reply = tpm.call(Ordinal.RELEASE_TRANSPORT_SIGNED, anti_replay, [signing_key], [session])
    closed = reply.take(_LOCALITY_SIZE + _TICKS_SIZE)
    return Log(secret, opened, executed, output, closed, reply.sized(4))


def _sha1(data: bytes) -> bytes:
    return hashlib.sha1(data).digest()


def _log_in(parameters: bytes) -> bytes:
    return u16(_TAG_LOG_IN) + _sha1(parameters) + bytes(20)


def _log_out(ticks: bytes, parameters: bytes, locality: bytes) -> bytes:
    return u16(_TAG_LOG_OUT) + ticks + _sha1(parameters) + locality

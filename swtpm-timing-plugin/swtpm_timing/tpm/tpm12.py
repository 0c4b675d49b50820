"""A client for the TPM 1.2 commands that are measured (TPM Main Specification, part 3).

TrouSerS would add commands and a daemon of its own between a stopwatch and the TPM. Here the
command that a method is named after is always the last that it sends.
"""

import hashlib
import hmac
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from enum import IntEnum

from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.connection import HEADER_SIZE, Connection, code_of
from swtpm_timing.tpm.wire import Reader, TpmError, call, frame, insist, u8, u16, u32

WELL_KNOWN_SECRET = bytes(20)
ALL_PCRS = u16(3) + b"\xff\xff\xff"
RESOURCE_KEY, RESOURCE_SESSION = 1, 2
CAPABILITY_VERSION = 0x1A
TAG_NO_SESSIONS = 0xC1  # each session adds 1
TAG_REPLY = 0xC4
REPLY_SESSION_SIZE = 41
STRUCTURE_VERSION = bytes([1, 1, 0, 0])

_ENTITY_KEY, _ENTITY_OWNER, _ENTITY_KEY_BLOB = 1, 2, 5
_OWNER_HANDLE, _SRK_HANDLE = 0x40000001, 0x40000000
_PROTOCOL_CHANGE_AUTH, _PROTOCOL_OWNER = 4, 5
_SCHEME_MIGRATE = 1


_TAG_ONE_SESSION = TAG_NO_SESSIONS + 1
_KH_TRANSPORT = 0x40000003  # in place of a key: the session's secret is sent as it is
_LOGGED_AND_EXCLUSIVE = u16(0x1E) + u32(2 | 4) + u32(7) + u16(1)  # TPM_TRANSPORT_PUBLIC
_TAG_SIGN_INFO, _TAG_LOG_IN, _TAG_LOG_OUT = 0x05, 0x10, 0x11
_LOCALITY_SIZE, _TICKS_SIZE, _NONCE_SIZE = 4, 32, 20


class Ordinal(IntEnum):
    OIAP = 0x0A
    OSAP = 0x0B
    CHANGE_AUTH = 0x0C
    TAKE_OWNERSHIP = 0x0D
    EXTEND = 0x14
    PCR_READ = 0x15
    QUOTE = 0x16
    SEAL = 0x17
    UNSEAL = 0x18
    UNBIND = 0x1E
    CREATE_WRAP_KEY = 0x1F
    LOAD_KEY = 0x20
    GET_PUB_KEY = 0x21
    EVICT_KEY = 0x22
    CREATE_MIGRATION_BLOB = 0x28
    AUTHORIZE_MIGRATION_KEY = 0x2B
    SIGN = 0x3C
    QUOTE_2 = 0x3E
    LOAD_KEY_2 = 0x41
    GET_RANDOM = 0x46
    GET_CAPABILITY = 0x65
    CREATE_ENDORSEMENT_KEY_PAIR = 0x78
    MAKE_IDENTITY = 0x79
    ACTIVATE_IDENTITY = 0x7A
    READ_PUBEK = 0x7C
    SHA1_START = 0xA0
    SHA1_UPDATE = 0xA1
    SHA1_COMPLETE = 0xA2
    FLUSH_SPECIFIC = 0xBA
    CREATE_COUNTER = 0xDC
    INCREMENT_COUNTER = 0xDD
    READ_COUNTER = 0xDE
    ESTABLISH_TRANSPORT = 0xE6
    EXECUTE_TRANSPORT = 0xE7
    RELEASE_TRANSPORT_SIGNED = 0xE8


class Usage(IntEnum):
    SIGNING = 0x10
    STORAGE = 0x11
    IDENTITY = 0x12
    BIND = 0x14


@dataclass(frozen=True)
class Key:
    """A key that is loaded in the TPM."""

    handle: int
    secret: bytes = WELL_KNOWN_SECRET


@dataclass(frozen=True)
class KeyBlob:
    """A TPM_KEY structure, and the parts of it that commands ask for."""

    whole: bytes
    parameters: bytes
    modulus: bytes
    encrypted: bytes

    @classmethod
    def parse(cls, whole: bytes) -> "KeyBlob":
        reader = Reader(whole)
        reader.take(11)  # version, usage, flags, authDataUsage
        parameters = reader.take(8) + sized(reader.sized(4))
        reader.sized(4)  # PCRInfo
        return cls(whole, parameters, reader.sized(4), reader.sized(4))

    @property
    def public(self) -> bytes:
        """Its TPM_PUBKEY."""
        return self.parameters + sized(self.modulus)

    def bind(self, data: bytes) -> bytes:
        """Encrypt data so that TPM_UnBind gives it back."""
        return public_rsa.tpm12_encrypt(self.modulus, STRUCTURE_VERSION + u8(2) + data)


@dataclass(frozen=True)
class Session:
    """An authorisation session, good for one command."""

    handle: int
    nonce_even: bytes
    secret: bytes
    nonce_odd: bytes

    def hide(self, secret: bytes, nonce: bytes | None = None) -> bytes:
        """Encrypt a new secret for the TPM. Only an OSAP session can."""
        pad = hashlib.sha1(self.secret + (nonce or self.nonce_even)).digest()
        return bytes(a ^ b for a, b in zip(secret, pad, strict=True))

    def authorize(self, digest: bytes, keep: bool = False) -> bytes:
        tail = self.nonce_odd + u8(keep)
        proof = hmac.digest(self.secret, digest + self.nonce_even + tail, "sha1")
        return u32(self.handle) + tail + proof


def sized(data: bytes) -> bytes:
    return u32(len(data)) + data


def key_parameters(usage: Usage, bits: int) -> bytes:
    signs = usage in (Usage.SIGNING, Usage.IDENTITY)
    schemes = u16(1) + u16(2) if signs else u16(3) + u16(1)  # PKCS #1 with SHA-1, or OAEP
    return u32(1) + schemes + sized(u32(bits) + u32(2) + u32(0))


def key_template(usage: Usage, bits: int = 2048, migratable: bool = False) -> bytes:
    """Return a TPM_KEY that asks for a key which always needs authorisation."""
    head = STRUCTURE_VERSION + u16(usage) + u32(2 if migratable else 0) + u8(1)
    return head + key_parameters(usage, bits) + 3 * sized(b"")


class Tpm12:
    """A TPM 1.2. The keys and blobs that it makes all have the well-known secret."""

    def __init__(
        self,
        connection: Connection,
        owner_secret: bytes = WELL_KNOWN_SECRET,
        srk_secret: bytes = WELL_KNOWN_SECRET,
    ) -> None:
        self.connection = connection
        self.owner_secret = owner_secret
        self.srk = Key(_SRK_HANDLE, srk_secret)

    def call(
        self,
        ordinal: int,
        parameters: bytes = b"",
        handles: Sequence[int] = (),
        sessions: Sequence[Session] = (),
    ) -> Reader:
        """Send any command, and return the parameters of its response."""
        digest = hashlib.sha1(u32(ordinal) + parameters).digest()
        trailer = b"".join(session.authorize(digest) for session in sessions)
        body = b"".join(map(u32, handles)) + parameters + trailer
        reply = insist(self.connection, TAG_NO_SESSIONS + len(sessions), ordinal, body)
        return Reader(reply.take(len(reply.rest) - REPLY_SESSION_SIZE * len(sessions)))

    def oiap(self, secret: bytes = WELL_KNOWN_SECRET) -> Session:
        reply = self.call(Ordinal.OIAP)
        return Session(reply.number(4), reply.take(20), secret, os.urandom(20))

    def osap(self, key: Key | None = None) -> Session:
        """Start a session that is bound to a key, or to the owner."""
        entity = u16(_ENTITY_KEY if key else _ENTITY_OWNER)
        nonce = os.urandom(20)
        reply = self.call(Ordinal.OSAP, entity + u32(key.handle if key else _OWNER_HANDLE) + nonce)
        handle, nonce_even = reply.number(4), reply.take(20)
        secret = key.secret if key else self.owner_secret
        shared = hmac.digest(secret, reply.take(20) + nonce, "sha1")
        return Session(handle, nonce_even, shared, os.urandom(20))

    @classmethod
    def owned(cls, connection: Connection) -> "Tpm12":
        """Give a blank TPM an endorsement key and an owner, and return its client."""
        tpm = cls(connection)
        tpm.take_ownership(tpm.create_endorsement_key())
        return tpm

    def create_endorsement_key(self) -> bytes:
        """Return the new key's modulus."""
        parameters = os.urandom(20) + key_parameters(Usage.STORAGE, 2048)
        reply = self.call(Ordinal.CREATE_ENDORSEMENT_KEY_PAIR, parameters)
        reply.take(8)
        reply.sized(4)
        return reply.sized(4)

    def take_ownership(self, endorsement_modulus: bytes) -> None:
        parameters = u16(_PROTOCOL_OWNER)
        for secret in (self.owner_secret, self.srk.secret):
            parameters += sized(public_rsa.tpm12_encrypt(endorsement_modulus, secret))
        parameters += key_template(Usage.STORAGE)
        self.call(Ordinal.TAKE_OWNERSHIP, parameters, sessions=[self.oiap(self.owner_secret)])

    def create_wrap_key(self, usage: Usage, bits: int = 2048, migratable: bool = False) -> KeyBlob:
        session = self.osap(self.srk)
        secrets = session.hide(WELL_KNOWN_SECRET)
        secrets += session.hide(WELL_KNOWN_SECRET, session.nonce_odd)
        parameters = secrets + key_template(usage, bits, migratable)
        reply = self.call(Ordinal.CREATE_WRAP_KEY, parameters, [self.srk.handle], [session])
        return KeyBlob.parse(reply.rest)

    def load_key(self, blob: KeyBlob) -> Key:
        return Key(self._use(self.srk, Ordinal.LOAD_KEY_2, blob.whole).number(4))

    def flush_key(self, key: Key) -> None:
        self.flush(key.handle, RESOURCE_KEY)

    def flush(self, handle: int, resource_type: int) -> None:
        self.call(Ordinal.FLUSH_SPECIFIC, u32(resource_type), [handle])

    def capability(self, area: int, detail: bytes = b"") -> Reader:
        return Reader(self.call(Ordinal.GET_CAPABILITY, u32(area) + sized(detail)).sized(4))

    def seal(self, key: Key, data: bytes) -> bytes:
        session = self.osap(key)
        parameters = session.hide(WELL_KNOWN_SECRET) + sized(b"") + sized(data)
        return self.call(Ordinal.SEAL, parameters, [key.handle], [session]).rest

    def unseal(self, key: Key, sealed: bytes, secret: bytes = WELL_KNOWN_SECRET) -> bytes:
        sessions = [self.oiap(key.secret), self.oiap(secret)]
        return self.call(Ordinal.UNSEAL, sealed, [key.handle], sessions).sized(4)

    def unbind(self, key: Key, bound: bytes) -> bytes:
        return self._use(key, Ordinal.UNBIND, sized(bound)).sized(4)

    def sign(self, key: Key, digest: bytes) -> bytes:
        return self._use(key, Ordinal.SIGN, sized(digest)).sized(4)

    def quote(self, key: Key, nonce: bytes, selection: bytes = ALL_PCRS) -> bytes:
        return self._use(key, Ordinal.QUOTE, nonce + selection).rest

    def authorize_migration_key(self, destination: KeyBlob) -> bytes:
        parameters = u16(_SCHEME_MIGRATE) + destination.public
        session = self.oiap(self.owner_secret)
        return self.call(Ordinal.AUTHORIZE_MIGRATION_KEY, parameters, sessions=[session]).rest

    def create_migration_blob(self, blob: KeyBlob, authorization: bytes) -> bytes:
        parameters = u16(_SCHEME_MIGRATE) + authorization + sized(blob.encrypted)
        sessions = [self.oiap(self.srk.secret), self.oiap()]
        handles = [self.srk.handle]
        return self.call(Ordinal.CREATE_MIGRATION_BLOB, parameters, handles, sessions).rest

    def change_auth(self, blob: KeyBlob, new_secret: bytes) -> bytes:
        """Return the key's encrypted part with a new secret. The TPM itself does not change."""
        sessions = [self.osap(self.srk), self.oiap()]
        parameters = u16(_PROTOCOL_CHANGE_AUTH) + sessions[0].hide(new_secret)
        parameters += u16(_ENTITY_KEY_BLOB) + sized(blob.encrypted)
        return self.call(Ordinal.CHANGE_AUTH, parameters, [self.srk.handle], sessions).sized(4)

    def get_random(self, size: int) -> bytes:
        return self.call(Ordinal.GET_RANDOM, u32(size)).sized(4)

    def extend(self, pcr: int, digest: bytes) -> bytes:
        return self.call(Ordinal.EXTEND, u32(pcr) + digest).take(20)

    def pcr_read(self, pcr: int) -> bytes:
        return self.call(Ordinal.PCR_READ, u32(pcr)).take(20)

    def _use(self, key: Key, ordinal: Ordinal, parameters: bytes) -> Reader:
        return self.call(ordinal, parameters, [key.handle], [self.oiap(key.secret)])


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

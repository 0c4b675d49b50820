"""A client for the TPM 2.0 commands that are measured (TPM 2.0 Library, part 3).

Every template has noDA: no use of such a key counts towards the TPM's lockout.

It authorises with the empty password only, so it adds no command of its own to those asked for.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from swtpm_timing.errors import Error
from swtpm_timing.profiles import abilities
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.wire import Reader, insist, u8, u16, u32

ALGORITHMS = {name.upper(): number for name, number in abilities.named("algorithms").items()}
CURVES = {
    "NIST_P192": 0x01,
    "NIST_P224": 0x02,
    "NIST_P256": 0x03,
    "NIST_P384": 0x04,
    "NIST_P521": 0x05,
    "BN_P256": 0x10,
    "BN_P638": 0x11,
    "SM2_P256": 0x20,
}

NO_DA = 0x400
FIXED, MADE_INSIDE, USER_WITH_AUTH = 0x12, 0x20, 0x40
RESTRICTED, DECRYPT, SIGN = 0x10000, 0x20000, 0x40000


OWNER, NULL_HIERARCHY = 0x40000001, 0x40000007
TAG_NO_SESSIONS, TAG_SESSIONS = 0x8001, 0x8002
EMPTY = u16(0)
EMPTY_PASSWORD = u32(0x40000009) + EMPTY + u8(1) + EMPTY
NO_TICKET = u16(0x8024) + u32(NULL_HIERARCHY) + EMPTY  # a TPMT_TK_HASHCHECK

HMAC_SESSION, POLICY_SESSION = 0, 1
CAPABILITY_HANDLES, CAPABILITY_PROPERTIES = 1, 6


class UnknownAlgorithmError(Error):
    """A test names a key or a scheme that has no number here."""


def algorithm(name: str) -> bytes:
    return _number(name, ALGORITHMS)


def curve(key: str) -> bytes:
    return _number(key.removeprefix("ECC-"), CURVES)


def _number(name: str, numbers: Mapping[str, int]) -> bytes:
    if name not in numbers:
        raise UnknownAlgorithmError(f"unknown algorithm {name}")
    return u16(numbers[name])


def _bits(text: str) -> bytes:
    if not text.isdecimal() or int(text) > 0xFFFF:
        raise UnknownAlgorithmError(f"unknown key size {text}")
    return u16(int(text))


NULL, SHA256 = algorithm("NULL"), algorithm("SHA256")
AES_128_CFB = algorithm("AES") + u16(128) + algorithm("CFB")


def name_of(public: bytes) -> bytes:
    return SHA256 + hashlib.sha256(public).digest()


def signing_scheme(name: str, counter: bytes = EMPTY) -> bytes:
    return algorithm(name) + SHA256 + (counter if name == "ECDAA" else b"")


def ordinary(key: str, scheme: str = "NULL", mode: str = "NULL") -> bytes:
    """Return an unrestricted key that serves any scheme, but for ECDAA, which needs its own."""
    family, _, size = key.partition("-")
    if family == "HMAC":
        return _head("KEYEDHASH", MADE_INSIDE | SIGN) + algorithm("HMAC") + algorithm(size) + EMPTY
    if family not in ("RSA", "ECC"):
        cipher = algorithm(family) + _bits(size) + algorithm(mode)
        return _head("SYMCIPHER", MADE_INSIDE | SIGN | DECRYPT) + cipher + EMPTY
    if scheme == "ECDAA":
        return _asymmetric(key, SIGN, NULL + signing_scheme(scheme))
    return _asymmetric(key, SIGN | DECRYPT, NULL + NULL)


def storage(key: str, unique: bytes = b"") -> bytes:
    """Return a parent. As a primary key, it is another key for each `unique`."""
    return _asymmetric(key, FIXED | RESTRICTED | DECRYPT, AES_128_CFB + NULL, unique)


def sealed_data() -> bytes:
    return _head("KEYEDHASH", FIXED) + NULL + EMPTY


def _head(kind: str, attributes: int) -> bytes:
    return algorithm(kind) + SHA256 + u32(attributes | USER_WITH_AUTH | NO_DA) + EMPTY


def _asymmetric(key: str, attributes: int, schemes: bytes, unique: bytes = b"") -> bytes:
    family, _, size = key.partition("-")
    head = _head(family, attributes | MADE_INSIDE) + schemes
    if family == "RSA":
        return head + _bits(size) + u32(0) + sized(unique)
    return head + curve(key) + NULL + sized(unique) + EMPTY


class Code(IntEnum):
    """Command codes, named as the specification and the traces name them."""

    NV_UndefineSpace = 0x122
    NV_DefineSpace = 0x12A
    CreatePrimary = 0x131
    NV_Increment = 0x134
    NV_Write = 0x137
    PCR_Event = 0x13C
    SequenceComplete = 0x13E
    Certify = 0x148
    Duplicate = 0x14B
    NV_Read = 0x14E
    PolicySecret = 0x151
    Create = 0x153
    ECDH_ZGen = 0x154
    HMAC = 0x155
    Import = 0x156
    Load = 0x157
    Quote = 0x158
    RSA_Decrypt = 0x159
    HMAC_Start = 0x15B
    SequenceUpdate = 0x15C
    Sign = 0x15D
    Unseal = 0x15E
    ContextLoad = 0x161
    ContextSave = 0x162
    ECDH_KeyGen = 0x163
    EncryptDecrypt = 0x164
    FlushContext = 0x165
    LoadExternal = 0x167
    NV_ReadPublic = 0x169
    PolicyAuthValue = 0x16B
    PolicyCommandCode = 0x16C
    PolicyOR = 0x171
    ReadPublic = 0x173
    RSA_Encrypt = 0x174
    StartAuthSession = 0x176
    VerifySignature = 0x177
    GetCapability = 0x17A
    GetRandom = 0x17B
    Hash = 0x17D
    PCR_Read = 0x17E
    PolicyPCR = 0x17F
    PolicyRestart = 0x180
    ReadClock = 0x181
    PCR_Extend = 0x182
    HashSequenceStart = 0x186
    PolicyDuplicationSelect = 0x188
    PolicyGetDigest = 0x189
    TestParms = 0x18A
    Commit = 0x18B
    ZGen_2Phase = 0x18D
    EC_Ephemeral = 0x18E
    CreateLoaded = 0x191
    EncryptDecrypt2 = 0x193


MAKES_HANDLE = frozenset(
    {
        Code.CreatePrimary,
        Code.CreateLoaded,
        Code.Load,
        Code.LoadExternal,
        Code.ContextLoad,
        Code.StartAuthSession,
        Code.HashSequenceStart,
        Code.HMAC_Start,
    }
)


@dataclass(frozen=True)
class Blob:
    """An object as TPM2_Create returns it."""

    private: bytes
    public: bytes


def sized(data: bytes) -> bytes:
    return u16(len(data)) + data


def creation(template: bytes, data: bytes = b"") -> bytes:
    """Return the two parameters with which every command that makes an object begins."""
    return sized(EMPTY + sized(data)) + sized(template)


class Tpm2:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def call(
        self,
        code: int,
        parameters: bytes = b"",
        *,
        authorized: Sequence[int] = (),
        handles: Sequence[int] = (),
    ) -> Reader:
        """Send any command. Return its response's handle, if it has one, and then its parameters.

        The `authorized` handles come first, each with the empty password.
        """
        body = b"".join(map(u32, [*authorized, *handles]))
        if not authorized:
            return insist(self.connection, TAG_NO_SESSIONS, code, body + parameters)
        passwords = EMPTY_PASSWORD * len(authorized)
        reply = insist(
            self.connection, TAG_SESSIONS, code, body + u32(len(passwords)) + passwords + parameters
        )
        return Reader(reply.take(4 if code in MAKES_HANDLE else 0) + reply.sized(4))

    def create_primary(self, template: bytes) -> int:
        """Make a key in the null hierarchy, which needs no secret and ends with the next boot."""
        parameters = creation(template) + EMPTY + u32(0)
        return self.call(Code.CreatePrimary, parameters, authorized=[NULL_HIERARCHY]).number(4)

    def create(self, parent: int, template: bytes, data: bytes = b"") -> Blob:
        parameters = creation(template, data) + EMPTY + u32(0)
        reply = self.call(Code.Create, parameters, authorized=[parent])
        return Blob(reply.sized(2), reply.sized(2))

    def load(self, parent: int, blob: Blob) -> int:
        parameters = sized(blob.private) + sized(blob.public)
        return self.call(Code.Load, parameters, authorized=[parent]).number(4)

    def flush(self, handle: int) -> None:
        self.call(Code.FlushContext, u32(handle))

    @contextmanager
    def flushing(self, handle: int) -> Iterator[int]:
        try:
            yield handle
        finally:
            self.flush(handle)

    def properties(self, first: int, count: int) -> dict[int, int]:
        reply = self._capability(CAPABILITY_PROPERTIES, first, count)
        return {reply.number(4): reply.number(4) for _ in range(reply.number(4))}

    def handles(self, first: int, count: int = 64) -> list[int]:
        """List the handles in use, of the same type as `first` and from it on."""
        reply = self._capability(CAPABILITY_HANDLES, first, count)
        return [reply.number(4) for _ in range(reply.number(4))]

    def _capability(self, capability: int, first: int, count: int) -> Reader:
        reply = self.call(Code.GetCapability, u32(capability) + u32(first) + u32(count))
        reply.take(5)  # moreData, capability
        return reply

"""The TPM oracle's protocol on a TPM 1.2 with the `oracle` extension (Gunupudi and Tate, VI-A)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from swtpm_timing.errors import Refused
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm12 import KeyBlob, Tpm12, Usage, key_parameters, sized
from swtpm_timing.tpm.wire import Reader, u32


class Ordinal(IntEnum):
    CMK_APPROVE_MA = 0x1D
    ENROL = 0x20000100
    CREATE_KEY = 0x20000101
    LOAD_KEY = 0x20000102
    FLUSH_KEY = 0x20000103
    CERTIFY_KEY = 0x20000104
    CREATE_BLOB = 0x20000105
    CONVERT_MIGRATION = 0x20000106
    HMAC = 0x20000107


@dataclass(frozen=True)
class Member:
    """A TPM's two moduli. As in the paper, all parties know beforehand that these are a TPM's."""

    storage: bytes
    identity: bytes


@dataclass(frozen=True)
class SharedKey:
    """The key as its source holds it. `public` and `certificate` go to every destination."""

    handle: int
    blob: bytes
    public: bytes
    certificate: bytes


def destinations(members: Sequence[Member]) -> bytes:
    return b"".join(hashlib.sha1(member.storage).digest() for member in members)


class Party:
    """A host whose TPM has an owner. Of `members`, the first is always the source."""

    def __init__(self, connection: Connection) -> None:
        self.tpm = Tpm12(connection)
        reply = self.tpm.call(Ordinal.ENROL)
        storage, self.identity_blob = reply.sized(4), reply.rest
        self.member = Member(storage, reply.sized(4))

    def load(self, blob: bytes) -> int:
        return self.tpm.call(Ordinal.LOAD_KEY, blob).number(4)

    def unload(self, handle: int) -> None:
        self.tpm.call(Ordinal.FLUSH_KEY, handles=[handle])

    def create(self, members: Sequence[Member], nonce: bytes) -> SharedKey:
        """Steps 1a to 1c: make a key that can go to these members only, and certify it."""
        digest = hashlib.sha1(destinations(members)).digest()
        owner = self.tpm.oiap(self.tpm.owner_secret)
        self.tpm.call(Ordinal.CMK_APPROVE_MA, digest, sessions=[owner])
        blob = self.tpm.call(Ordinal.CREATE_KEY, digest).rest
        key, identity = self.load(blob), self.load(self.identity_blob)
        certificate = self.tpm.call(Ordinal.CERTIFY_KEY, nonce, [key, identity]).sized(4)
        self.unload(identity)
        return SharedKey(key, blob, Reader(blob).sized(4), certificate)

    def export(self, key: SharedKey, members: Sequence[Member], to: Member) -> bytes:
        """Step 1d: return a migration blob for one member."""
        parameters = key_parameters(Usage.STORAGE, 2048)
        self.tpm.authorize_migration_key(KeyBlob(b"", parameters, to.storage, b""))
        request = sized(destinations(members)) + sized(to.storage) + key.blob
        return self.tpm.call(Ordinal.CREATE_BLOB, request).sized(4)

    def install(
        self, key: SharedKey, members: Sequence[Member], nonce: bytes, migration: bytes
    ) -> int:
        """Step 2: check the certificate, and return the handle of the key in this TPM."""
        if not public_rsa.tpm12_verifies(
            members[0].identity, b"CERT" + key.public + nonce, key.certificate
        ):
            raise Refused("the source's TPM did not certify this key")
        if not key.public.startswith(hashlib.sha1(destinations(members)).digest()):
            raise Refused("the key can migrate to other TPMs than those agreed on")
        request = sized(destinations(members)) + sized(key.public) + sized(migration)
        return self.load(self.tpm.call(Ordinal.CONVERT_MIGRATION, request).rest)

    def query(self, handle: int, data: bytes) -> bytes:
        """Step 3."""
        return self.tpm.call(Ordinal.HMAC, u32(handle) + sized(data)).rest

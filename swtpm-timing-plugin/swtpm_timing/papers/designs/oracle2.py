"""The same oracle on an unmodified TPM 2.0: an HMAC key whose policy lists its possible parents.

The policy is an OR of one TPM2_PolicyDuplicationSelect for each member, so there are at most 8.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from swtpm_timing.errors import Refused
from swtpm_timing.extension.keys import verifies
from swtpm_timing.tpm import tpm2 as templates
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm2 import (
    EMPTY,
    NULL,
    NULL_HIERARCHY,
    POLICY_SESSION,
    SHA256,
    TAG_SESSIONS,
    Blob,
    Code,
    Tpm2,
    algorithm,
    name_of,
    sized,
)
from swtpm_timing.tpm.wire import Reader, call, u8, u32

MAX_MEMBERS = 8

_CERTIFY_INFO = bytes.fromhex("ff5443478017")  # TPM_GENERATED_VALUE, TPM_ST_ATTEST_CERTIFY
_SHARED_ATTRIBUTES = (
    templates.MADE_INSIDE | templates.USER_WITH_AUTH | templates.NO_DA | templates.SIGN
)
_IDENTITY_ATTRIBUTES = _SHARED_ATTRIBUTES | templates.FIXED | templates.RESTRICTED
_IDENTITY = (
    algorithm("ECC")
    + SHA256
    + u32(_IDENTITY_ATTRIBUTES)
    + EMPTY
    + NULL
    + templates.signing_scheme("ECDSA")
    + templates.curve("NIST_P256")
    + NULL
    + 2 * EMPTY
)


@dataclass(frozen=True)
class Member:
    """The public areas of a TPM's storage key and identity key."""

    storage: bytes
    identity: bytes


@dataclass(frozen=True)
class SharedKey:
    handle: int
    public: bytes
    attestation: bytes
    signature: bytes


def _branches(members: Sequence[Member]) -> list[bytes]:
    start = bytes(32) + u32(Code.PolicyDuplicationSelect)
    return [hashlib.sha256(start + name_of(one.storage) + u8(0)).digest() for one in members]


def _template_head(members: Sequence[Member]) -> bytes:
    policy = hashlib.sha256(bytes(32) + u32(Code.PolicyOR) + b"".join(_branches(members))).digest()
    head = algorithm("KEYEDHASH") + SHA256 + u32(_SHARED_ATTRIBUTES) + sized(policy)
    return head + algorithm("HMAC") + SHA256


class Party:
    """A host with a stock TPM 2.0, which has room for three objects. See `oracle.Party`."""

    def __init__(self, connection: Connection) -> None:
        self.tpm = Tpm2(connection)
        self.parent = self.tpm.create_primary(templates.storage("RSA-2048"))
        self.identity = self.tpm.create(self.parent, _IDENTITY)
        storage = self.tpm.call(Code.ReadPublic, handles=[self.parent]).sized(2)
        self.member = Member(storage, self.identity.public)

    def unload(self, handle: int) -> None:
        self.tpm.flush(handle)

    def create(self, members: Sequence[Member], nonce: bytes) -> SharedKey:
        blob = self.tpm.create(self.parent, _template_head(members) + EMPTY)
        key = self.tpm.load(self.parent, blob)
        with self.tpm.flushing(self.tpm.load(self.parent, self.identity)) as identity:
            reply = self.tpm.call(Code.Certify, sized(nonce) + NULL, authorized=[key, identity])
        attestation = reply.sized(2)
        reply.take(4)  # the scheme
        signature = b"".join(reply.sized(2).rjust(32, b"\0") for _ in "rs")
        return SharedKey(key, blob.public, attestation, signature)

    def export(self, key: SharedKey, members: Sequence[Member], to: Member) -> bytes:
        tpm, branches = self.tpm, _branches(members)
        start = sized(os.urandom(16)) + EMPTY + u8(POLICY_SESSION) + NULL + SHA256
        external = EMPTY + sized(to.storage) + u32(NULL_HIERARCHY)
        with (
            tpm.flushing(tpm.call(Code.LoadExternal, external).number(4)) as parent,
            tpm.flushing(
                tpm.call(Code.StartAuthSession, start, handles=2 * [NULL_HIERARCHY]).number(4)
            ) as session,
        ):
            names = sized(name_of(key.public)) + sized(name_of(to.storage)) + u8(0)
            tpm.call(Code.PolicyDuplicationSelect, names, handles=[session])
            choices = u32(len(branches)) + b"".join(map(sized, branches))
            tpm.call(Code.PolicyOR, choices, handles=[session])
            authorization = u32(session) + EMPTY + u8(1) + EMPTY
            body = u32(key.handle) + u32(parent) + u32(len(authorization)) + authorization
            reply = call(tpm.connection, TAG_SESSIONS, Code.Duplicate, body + EMPTY + NULL)
        return reply.sized(4)[len(EMPTY) :]  # the duplicate, and its encrypted seed

    def install(
        self, key: SharedKey, members: Sequence[Member], nonce: bytes, migration: bytes
    ) -> int:
        _check_certificate(key, members[0], nonce)
        if not key.public.startswith(_template_head(members)):
            raise Refused("the key can migrate to other TPMs than those agreed on")
        request = EMPTY + sized(key.public) + migration + NULL
        private = self.tpm.call(Code.Import, request, authorized=[self.parent]).sized(2)
        return self.tpm.load(self.parent, Blob(private, key.public))

    def query(self, handle: int, data: bytes) -> bytes:
        return self.tpm.call(Code.HMAC, sized(data) + NULL, authorized=[handle]).sized(2)


def _check_certificate(key: SharedKey, source: Member, nonce: bytes) -> None:
    unique = Reader(source.identity[len(_IDENTITY) - 2 * len(EMPTY) :])
    point = b"\4" + b"".join(unique.sized(2).rjust(32, b"\0") for _ in "xy")
    if verifies("p256", point, key.attestation, key.signature):
        attested = Reader(key.attestation)
        kind, _, challenge = attested.take(6), attested.sized(2), attested.sized(2)
        attested.take(25)  # the clock and the firmware version
        if (kind, challenge, attested.sized(2)) == (_CERTIFY_INFO, nonce, name_of(key.public)):
            return
    raise Refused("the source's TPM did not certify this key")

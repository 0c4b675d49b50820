"""The TPM oracle of Gunupudi and Tate (SPECTS 2010, section VI): a shared, secret HMAC key.

The key can migrate only to the storage keys on a list that is fixed when it is made. libtpms gives
no new command its private keys, so the oracle has a storage key and an identity key of its own.
Neither needs authorisation. The owner's consent is the two stock commands, which are watched here.
"""

from enum import IntEnum
from hmac import compare_digest

from swtpm_timing.extension import Extension, Reason, Refusal, Request, RsaKey, Tpm
from swtpm_timing.tpm.connection import HEADER_SIZE, code_of
from swtpm_timing.tpm.tpm12 import sized
from swtpm_timing.tpm.wire import u8, u32

extension = Extension("1.2")

DIGEST = 20
KEY_SLOTS = 8
MAX_CONSENTS = 256
MIGRATE_FAIL = 0x0F
NO_STORAGE_KEY = 0x12  # TPM_NOSRK


class Kind(IntEnum):
    """What a blob holds. A key that came from outside may be known there, so it is told apart."""

    IDENTITY = 1
    MADE_HERE = 2
    IMPORTED = 3
    MIGRATING = 4


def storage_key(tpm: Tpm) -> RsaKey:
    if "modulus" not in tpm.persistent:
        raise Refusal(NO_STORAGE_KEY)
    return RsaKey(tpm.persistent["modulus"], tpm.persistent["prime"])


def wrap(tpm: Tpm, kind: Kind, public: bytes, secret: bytes) -> bytes:
    """Anyone can encrypt to the storage key. The proof shows that this TPM did."""
    modulus = storage_key(tpm).modulus
    inside = u8(kind) + tpm.persistent["proof"] + tpm.hash("sha1", public) + secret
    return sized(public) + sized(tpm.rsa_encrypt(modulus, inside))


def unwrap(tpm: Tpm, request: Request) -> tuple[int, bytes, bytes]:
    """Read the blob that ends a request. Return its kind, its public part and its secret."""
    public, encrypted = request.sized(4), request.sized(4)
    request.end()
    inside = tpm.rsa_decrypt(storage_key(tpm), encrypted)
    binding = tpm.persistent["proof"] + tpm.hash("sha1", public)
    if not compare_digest(inside[1 : 1 + len(binding)], binding):
        raise Refusal(Reason.INTEGRITY)
    return inside[0], public, inside[1 + len(binding) :]


def loaded(tpm: Tpm, handle: int, *kinds: Kind) -> tuple[bytes, bytes]:
    """Return a loaded key's public part and secret."""
    slot = Request(tpm.volatile.get(f"key {handle}", u8(0)))
    if slot.number(1) not in kinds:
        raise Refusal(Reason.HANDLE)
    return slot.sized(4), slot.rest


def public_part(tpm: Tpm, list_digest: bytes, secret: bytes) -> bytes:
    return list_digest + tpm.hash("sha1", b"HMAC key" + secret)


def require_listed(tpm: Tpm, destinations: bytes, public: bytes, modulus: bytes) -> None:
    listed = [destinations[at : at + DIGEST] for at in range(0, len(destinations), DIGEST)]
    if tpm.hash("sha1", destinations) != public[:DIGEST] or tpm.hash("sha1", modulus) not in listed:
        raise Refusal(MIGRATE_FAIL)


def note_consent(tpm: Tpm, digest: bytes) -> None:
    consents = tpm.volatile.get("consents", b"") + digest
    tpm.volatile["consents"] = consents[-MAX_CONSENTS * DIGEST :]


def require_consent(tpm: Tpm, digest: bytes) -> None:
    consents = tpm.volatile.get("consents", b"")
    if all(consents[at : at + DIGEST] != digest for at in range(0, len(consents), DIGEST)):
        raise Refusal(Reason.DENIED)


@extension.intercept(0x1D)
def approve_migration_authority(tpm: Tpm, command: bytes) -> bytes:
    response = tpm.transmit(command)
    if code_of(response) == 0:
        note_consent(tpm, command[HEADER_SIZE : HEADER_SIZE + DIGEST])
    return response


@extension.intercept(0x2B)
def authorize_migration_key(tpm: Tpm, command: bytes) -> bytes:
    response = tpm.transmit(command)
    if code_of(response) == 0:
        key = Request(response[HEADER_SIZE + 8 :])  # a TPM_PUBKEY, from its parameters on
        key.sized(4)
        note_consent(tpm, tpm.hash("sha1", key.sized(4)))
    return response


@extension.command(0x20000100, "TPM_Oracle_Enrol")
def enrol(tpm: Tpm, request: Request) -> bytes:
    """Return the storage key's modulus and the identity key's blob, making both the first time."""
    request.end()
    if "modulus" not in tpm.persistent:
        storage, identity = tpm.rsa_generate(), tpm.rsa_generate()
        tpm.persistent.update(
            modulus=storage.modulus, prime=storage.prime, proof=tpm.random(DIGEST)
        )
        tpm.persistent["identity"] = wrap(tpm, Kind.IDENTITY, identity.modulus, identity.prime)
    return sized(tpm.persistent["modulus"]) + tpm.persistent["identity"]


@extension.command(0x20000101, "TPM_Oracle_CreateKey")
def create_key(tpm: Tpm, request: Request) -> bytes:
    list_digest = request.take(DIGEST)
    request.end()
    require_consent(tpm, list_digest)
    secret = tpm.random(DIGEST)
    return wrap(tpm, Kind.MADE_HERE, public_part(tpm, list_digest, secret), secret)


@extension.command(0x20000102, "TPM_Oracle_LoadKey")
def load_key(tpm: Tpm, request: Request) -> bytes:
    kind, public, secret = unwrap(tpm, request)
    for handle in range(1, KEY_SLOTS + 1):
        if f"key {handle}" not in tpm.volatile:
            tpm.volatile[f"key {handle}"] = u8(kind) + sized(public) + secret
            return u32(handle)
    raise Refusal(Reason.SPACE)


@extension.command(0x20000103, "TPM_Oracle_FlushKey")
def flush_key(tpm: Tpm, request: Request) -> bytes:
    if tpm.volatile.pop(f"key {request.number(4)}", None) is None:
        raise Refusal(Reason.HANDLE)
    return b""


@extension.command(0x20000104, "TPM_Oracle_CertifyKey")
def certify_key(tpm: Tpm, request: Request) -> bytes:
    key, identity, nonce = request.number(4), request.number(4), request.take(DIGEST)
    request.end()
    public, _ = loaded(tpm, key, Kind.MADE_HERE)
    signer = RsaKey(*loaded(tpm, identity, Kind.IDENTITY))
    return sized(tpm.rsa_sign(signer, b"CERT" + public + nonce))


@extension.command(0x20000105, "TPM_Oracle_CreateBlob")
def create_blob(tpm: Tpm, request: Request) -> bytes:
    destinations, modulus = request.sized(4), request.sized(4)
    kind, public, secret = unwrap(tpm, request)
    if kind == Kind.IDENTITY:
        raise Refusal(MIGRATE_FAIL)
    require_listed(tpm, destinations, public, modulus)
    require_consent(tpm, tpm.hash("sha1", modulus))
    return sized(tpm.rsa_encrypt(modulus, u8(Kind.MIGRATING) + secret))


@extension.command(0x20000106, "TPM_Oracle_ConvertMigration")
def convert_migration(tpm: Tpm, request: Request) -> bytes:
    destinations, public, encrypted = request.sized(4), request.sized(4), request.sized(4)
    request.end()
    require_listed(tpm, destinations, public, storage_key(tpm).modulus)
    inside = tpm.rsa_decrypt(storage_key(tpm), encrypted)
    kind, secret = inside[:1], inside[1:]
    if kind != u8(Kind.MIGRATING) or public != public_part(tpm, public[:DIGEST], secret):
        raise Refusal(Reason.INTEGRITY)
    return wrap(tpm, Kind.IMPORTED, public, secret)


@extension.command(0x20000107, "TPM_HMAC")
def query(tpm: Tpm, request: Request) -> bytes:
    handle, data = request.number(4), request.sized(4)
    request.end()
    _, secret = loaded(tpm, handle, Kind.MADE_HERE, Kind.IMPORTED)
    return tpm.hmac("sha1", secret, data)

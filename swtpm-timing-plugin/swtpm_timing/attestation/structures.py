"""The structures of attestation, on TPM 1.2 (TPM Main Specification, part 2) and on TPM 2.0
(TPM 2.0 Library, parts 1 and 2). Both classes have the same methods.
"""

import hashlib
import hmac
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from cryptography.hazmat.primitives import hashes, padding
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from swtpm_timing.errors import Refused
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.tpm import public_rsa, tpm2, tpm12
from swtpm_timing.tpm.tpm2 import (
    DECRYPT,
    FIXED,
    MADE_INSIDE,
    NULL,
    RESTRICTED,
    SHA256,
    SIGN,
    algorithm,
    name_of,
)
from swtpm_timing.tpm.tpm12 import STRUCTURE_VERSION, KeyBlob, Usage, key_parameters
from swtpm_timing.tpm.wire import Fields, u16, u32

MAX_REPLY_BYTES = 1 << 16

_MIN_KEY_BITS, _MAX_KEY_BITS = 2048, 4096


_MIGRATABLE = 0x2
_AES_CBC = u32(6) + u16(0xFF)  # TPM_ALG_AES, and TrouSerS's scheme for CBC with padding
_NO_SIGNATURES = u16(1)
_GENERATED = b"\xffTCG"  # a restricted key signs nothing from outside that starts so
_CERTIFY, _QUOTE = u16(0x8017), u16(0x8018)
_IN_TPM = FIXED | MADE_INSIDE
_AES_BLOCK_BYTES = 16


@dataclass(frozen=True)
class IdentityRequest:
    """Asks a privacy CA to certify an AIK: a TPM_PUBKEY or a TPMT_PUBLIC."""

    tpm_version: str
    ek_certificate: bytes
    aik_public: bytes


@dataclass(frozen=True)
class Challenge:
    """A secret that only the EK's TPM can read, and only if it holds the AIK."""

    for_ek: bytes
    credential: bytes


@dataclass(frozen=True)
class Identity:
    """An AIK's X.509 certificate in DER, and the blob from which its own TPM loads it."""

    certificate: bytes
    blob: bytes


@dataclass(frozen=True)
class Quote:
    """A TPM_QUOTE_INFO or a TPMS_ATTEST, its signature, and the values that it is said to cover."""

    attested: bytes
    signature: bytes
    pcrs: Mapping[int, bytes]

    @classmethod
    def parse(cls, reply: bytes) -> "Quote":
        """Read the line with which the agent answers `quote`."""
        with parsing("quote"):
            attested, signature, indexes, *values = results(reply)
            return cls(attested, signature, dict(zip(indexes, values, strict=True)))


@dataclass(frozen=True)
class CertifiedKey:
    """A decryption key's public part, and what the AIK signed about it."""

    public: bytes
    attested: bytes
    signature: bytes


def results(reply: bytes) -> list[bytes]:
    """Return what follows the agent's `ok`, or raise ValueError."""
    if len(reply) > MAX_REPLY_BYTES:
        raise ValueError(f"it has more than {MAX_REPLY_BYTES} bytes")
    status, *words = reply.decode("ascii").rstrip("\r\n").split(" ")
    if status != "ok":
        raise ValueError("it does not start with ok")
    return [bytes.fromhex(word) for word in words]


@contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refused(f"the {what} is malformed: {error}") from None


def rsa_key(modulus: bytes) -> rsa.RSAPublicKey:
    """Return a key with the TPM's default exponent, or raise ValueError."""
    number = int.from_bytes(modulus)
    if not _MIN_KEY_BITS <= number.bit_length() <= _MAX_KEY_BITS or number % 2 == 0:
        raise ValueError(f"it is no RSA key of {_MIN_KEY_BITS} to {_MAX_KEY_BITS} bits")
    return public_rsa.key(modulus)


class Tpm12Structures:
    hash = hashes.SHA1()
    max_plaintext_bytes = 209  # OAEP's 214, less the header of a TPM_BOUND_DATA

    def aik(self, public: bytes) -> rsa.RSAPublicKey:
        """A TPM_PUBKEY has no attributes, but a TPM activates credentials for AIKs only."""
        with parsing("AIK"):
            return rsa_key(_modulus(public, Usage.IDENTITY))

    def challenge(self, ek: rsa.RSAPublicKey, aik_public: bytes, secret: bytes) -> Challenge:
        """Return an encrypted TPM_ASYM_CA_CONTENTS, and a TPM_SYM_CA_ATTESTATION."""
        key, vector = os.urandom(16), os.urandom(16)
        contents = _AES_CBC + u16(len(key)) + key + hashlib.sha1(aik_public).digest()
        padder = padding.PKCS7(128).padder()
        cipher = Cipher(algorithms.AES(key), modes.CBC(vector)).encryptor()
        hidden = vector + cipher.update(padder.update(secret) + padder.finalize())
        return Challenge(
            for_ek=ek.encrypt(contents, public_rsa.TPM12_OAEP),
            credential=u32(len(hidden)) + _AES_CBC + _NO_SIGNATURES + tpm12.sized(b"") + hidden,
        )

    def quoted(self, quote: Quote) -> tuple[bytes, bool]:
        """Return a quote's nonce, and whether it covers exactly the values that came with it."""
        with parsing("quote"):
            fields = Fields(quote.attested)
            fields.expect(STRUCTURE_VERSION + b"QUOT", "it is no TPM_QUOTE_INFO")
            digest, nonce = fields.take(20), fields.take(20)
            fields.end()
        return nonce, digest in (hashlib.sha1(one).digest() for one in _composites(quote.pcrs))

    def certified(self, attested: bytes, public: bytes) -> tuple[bytes, bool]:
        """Return a TPM_CERTIFY_INFO's nonce, and whether it is about this key."""
        with parsing("key's certification"):
            fields = Fields(attested)
            fields.expect(
                STRUCTURE_VERSION + u16(Usage.BIND), "it is no TPM_CERTIFY_INFO of a binding key"
            )
            flags = fields.number(4)
            fields.take(1)  # authDataUsage
            fields.expect(key_parameters(Usage.BIND, 2048), "the key is not RSA-2048 with OAEP")
            digest, nonce = fields.take(20), fields.take(20)
            fields.take(1)  # parentPCRStatus
            fields.sized(4)  # PCRInfo
            fields.end()
            modulus = _modulus(public, Usage.BIND)
        if flags & _MIGRATABLE:
            raise Refused("the key can leave its TPM")
        return nonce, digest == hashlib.sha1(modulus).digest()

    def encrypt(self, public: bytes, plaintext: bytes) -> bytes:
        return KeyBlob(b"", b"", _modulus(public, Usage.BIND), b"").bind(plaintext)


def _modulus(public: bytes, usage: Usage) -> bytes:
    fields = Fields(public)
    fields.expect(key_parameters(usage, 2048), f"it is no RSA-2048 {usage.name.lower()} key")
    modulus = fields.sized(4)
    fields.end()
    return modulus


def _composites(pcrs: Mapping[int, bytes]) -> Iterator[bytes]:
    """Give each TPM_PCR_COMPOSITE of these values: a selection may leave out PCRs 16 to 23."""
    selection = sum(1 << index for index in pcrs)
    values = tpm12.sized(b"".join(pcrs[index] for index in sorted(pcrs)))
    for size in (2, 3):
        if selection.bit_length() <= 8 * size:
            yield u16(size) + selection.to_bytes(size, "little") + values


class Tpm2Structures:
    hash = hashes.SHA256()
    max_plaintext_bytes = 190

    def aik(self, public: bytes) -> rsa.RSAPublicKey:
        return _key("AIK", public, RESTRICTED | SIGN, "RSASSA")

    def challenge(self, ek: rsa.RSAPublicKey, aik_public: bytes, secret: bytes) -> Challenge:
        """Do what TPM2_MakeCredential does, for an EK of the default template."""
        seed, name = os.urandom(32), name_of(aik_public)
        hidden = _aes_cfb(_kdfa(seed, b"STORAGE", name, 16), tpm2.sized(secret))
        integrity = hmac.digest(_kdfa(seed, b"INTEGRITY", b"", 32), hidden + name, "sha256")
        return Challenge(
            ek.encrypt(seed, public_rsa.tpm2_oaep(b"IDENTITY\0")), tpm2.sized(integrity) + hidden
        )

    def quoted(self, quote: Quote) -> tuple[bytes, bool]:
        """Return a quote's nonce, and whether it covers exactly the values that came with it."""
        with parsing("quote"):
            nonce, fields = _attest(quote.attested, _QUOTE)
            fields.expect(u32(1) + SHA256, "it is not over the SHA-256 bank alone")
            selection, digest = int.from_bytes(fields.sized(1), "little"), fields.sized(2)
            fields.end()
        values = b"".join(quote.pcrs[index] for index in sorted(quote.pcrs))
        selected = selection == sum(1 << index for index in quote.pcrs)
        return nonce, selected and digest == hashlib.sha256(values).digest()

    def certified(self, attested: bytes, public: bytes) -> tuple[bytes, bool]:
        """Return the nonce of what TPM2_Certify signed, and whether it is about this key."""
        with parsing("key's certification"):
            nonce, fields = _attest(attested, _CERTIFY)
            name = fields.sized(2)
            fields.sized(2)  # qualifiedName
            fields.end()
        _key("key", public, DECRYPT, "OAEP")
        return nonce, name == name_of(public)

    def encrypt(self, public: bytes, plaintext: bytes) -> bytes:
        return _key("key", public, DECRYPT, "OAEP").encrypt(plaintext, public_rsa.tpm2_oaep(None))


def _key(what: str, public: bytes, use: int, scheme: str) -> rsa.RSAPublicKey:
    """Read a TPMT_PUBLIC, and refuse it unless it stays in its TPM and has just this use."""
    with parsing(what):
        fields = Fields(public)
        fields.expect(algorithm("RSA") + SHA256, "it is no RSA key with a SHA-256 name")
        attributes = fields.number(4)
        if attributes & _IN_TPM != _IN_TPM:
            raise Refused(f"the {what} can leave its TPM")
        if attributes & (RESTRICTED | DECRYPT | SIGN) != use:
            kind = "restricted signing" if use & SIGN else "plain decryption"
            raise Refused(f"the {what} is not a {kind} key")
        fields.sized(2)  # authPolicy
        parameters = NULL + algorithm(scheme) + SHA256 + u16(2048) + u32(0)
        fields.expect(parameters, f"it is not RSA-2048 with {scheme} and SHA-256")
        modulus = fields.sized(2)
        fields.end()
        return rsa_key(modulus)


def _attest(attested: bytes, kind: bytes) -> tuple[bytes, Fields]:
    """Return a TPMS_ATTEST's extraData, and the part that depends on its kind."""
    fields = Fields(attested)
    fields.expect(_GENERATED, "no TPM generated it")
    fields.expect(kind, "it attests to something else")
    fields.sized(2)  # qualifiedSigner
    nonce = fields.sized(2)
    fields.take(25)  # clockInfo, firmwareVersion
    return nonce, fields


def _kdfa(seed: bytes, label: bytes, context: bytes, size: int) -> bytes:
    """KDFa with SHA-256, for keys that one round gives."""
    return hmac.digest(seed, u32(1) + label + b"\0" + context + u32(8 * size), "sha256")[:size]


def _aes_cfb(key: bytes, plaintext: bytes) -> bytes:
    """CFB from a zero IV. `cryptography` has that mode in no one place across its releases."""
    aes = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    block, hidden = bytes(_AES_BLOCK_BYTES), b""
    for start in range(0, len(plaintext), _AES_BLOCK_BYTES):
        block = bytes(a ^ b for a, b in zip(aes.update(block), plaintext[start:], strict=False))
        hidden += block
    return hidden


def of(tpm_version: str) -> Tpm12Structures | Tpm2Structures:
    if tpm_version not in TPM_VERSIONS:
        raise Refused(f"there is no TPM version {tpm_version!r}")
    return Tpm12Structures() if tpm_version == "1.2" else Tpm2Structures()

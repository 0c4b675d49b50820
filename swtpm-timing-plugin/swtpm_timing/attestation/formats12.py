"""The structures of attestation on TPM 1.2 (TPM Main Specification, part 2)."""

import hashlib
import os
from collections.abc import Iterator, Mapping

from cryptography.hazmat.primitives import hashes, padding
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from swtpm_timing.attestation.evidence import Challenge, Quote, parsing, rsa_key
from swtpm_timing.errors import Refused
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.tpm12 import (
    STRUCTURE_VERSION,
    KeyBlob,
    Usage,
    key_parameters,
    sized,
)
from swtpm_timing.tpm.wire import Fields, u16, u32

_MIGRATABLE = 0x2
_AES_CBC = u32(6) + u16(0xFF)  # TPM_ALG_AES, and TrouSerS's scheme for CBC with padding
_NO_SIGNATURES = u16(1)


class Tpm12Formats:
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
            credential=u32(len(hidden)) + _AES_CBC + _NO_SIGNATURES + sized(b"") + hidden,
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
    values = sized(b"".join(pcrs[index] for index in sorted(pcrs)))
    for size in (2, 3):
        if selection.bit_length() <= 8 * size:
            yield u16(size) + selection.to_bytes(size, "little") + values

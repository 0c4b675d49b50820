"""The structures of attestation on TPM 2.0 (TPM 2.0 Library, parts 1 and 2)."""

import hashlib
import hmac
import os

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from swtpm_timing.attestation.evidence import Challenge, Quote, parsing, rsa_key
from swtpm_timing.errors import Refused
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.tpm2 import sized
from swtpm_timing.tpm.tpm2_templates import (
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
from swtpm_timing.tpm.wire import Fields, u16, u32

_GENERATED = b"\xffTCG"  # a restricted key signs nothing from outside that starts so
_CERTIFY, _QUOTE = u16(0x8017), u16(0x8018)
_IN_TPM = FIXED | MADE_INSIDE
_AES_BLOCK_BYTES = 16


class Tpm2Formats:
    hash = hashes.SHA256()
    max_plaintext_bytes = 190

    def aik(self, public: bytes) -> rsa.RSAPublicKey:
        return _key("AIK", public, RESTRICTED | SIGN, "RSASSA")

    def challenge(self, ek: rsa.RSAPublicKey, aik_public: bytes, secret: bytes) -> Challenge:
        """Do what TPM2_MakeCredential does, for an EK of the default template."""
        seed, name = os.urandom(32), name_of(aik_public)
        hidden = _aes_cfb(_kdfa(seed, b"STORAGE", name, 16), sized(secret))
        integrity = hmac.digest(_kdfa(seed, b"INTEGRITY", b"", 32), hidden + name, "sha256")
        return Challenge(
            ek.encrypt(seed, public_rsa.tpm2_oaep(b"IDENTITY\0")), sized(integrity) + hidden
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

"""The building blocks. Each counts its work as preload/meter/ counts the same work of libtpms."""

import hashlib
import hmac
import math
import os
from collections import Counter
from enum import Enum
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from swtpm_timing.extension import keys
from swtpm_timing.extension.keys import RsaKey, Scheme, SigningKey
from swtpm_timing.tpm import public_rsa

Hash = Literal["sha1", "sha256", "sha384", "sha512"]

_RSA_BITS = (1024, 2048, 3072, 4096)
_SHA1_SIZE = 20
_CIPHER_BLOCK_SIZE = 16
_NONCE_SIZE = 12


class Reason(Enum):
    """The usual reasons, each with its return code on TPM 1.2 and on TPM 2.0."""

    TAG = (0x1E, 0x01E)  # TPM_BADTAG, TPM_RC_BAD_TAG
    SIZE = (0x19, 0x095)  # TPM_BAD_PARAM_SIZE, TPM_RC_SIZE
    VALUE = (0x03, 0x084)  # TPM_BAD_PARAMETER, TPM_RC_VALUE
    HANDLE = (0x0C, 0x08B)  # TPM_INVALID_KEYHANDLE, TPM_RC_HANDLE
    DENIED = (0x01, 0x09D)  # TPM_AUTHFAIL, TPM_RC_POLICY_FAIL
    INTEGRITY = (0x21, 0x09F)  # TPM_DECRYPT_ERROR, TPM_RC_INTEGRITY
    SIGNATURE = (0x62, 0x09B)  # TPM_BAD_SIGNATURE, TPM_RC_SIGNATURE
    SPACE = (0x11, 0x14B)  # TPM_NOSPACE, TPM_RC_NV_SPACE


class Refusal(Exception):
    """Ends a command with an error. Its work so far is charged; its changes of state are undone."""

    def __init__(self, reason: Reason | int) -> None:
        super().__init__(reason)
        self.reason = reason

    def code(self, tpm_version: str) -> int:
        if isinstance(self.reason, Reason):
            return self.reason.value[tpm_version == "2.0"]
        return self.reason


class Blocks:
    """Real cryptography, which leaves in `ops` what a chip would have had to do."""

    def __init__(self, tpm_version: str) -> None:
        self.tpm_version = tpm_version
        self.ops: Counter[str] = Counter()

    def random(self, size: int) -> bytes:
        """Return random bytes. As with libtpms, they cost only what is done with them."""
        return os.urandom(size)

    def hash(self, algorithm: Hash, data: bytes) -> bytes:
        self._count_hash(algorithm, len(data))
        return hashlib.new(algorithm, data).digest()

    def hmac(self, algorithm: Hash, key: bytes, data: bytes) -> bytes:
        engine = hashlib.new(algorithm)
        if len(key) > engine.block_size:
            self._count_hash(algorithm, len(key))
        self._count_hash(algorithm, engine.block_size + len(data))
        self._count_hash(algorithm, engine.block_size + engine.digest_size)
        if self.tpm_version == "2.0":
            self.ops["hmac"] += 1
        return hmac.digest(key, data, algorithm)

    def encrypt(self, key: bytes, data: bytes) -> bytes:
        """Encrypt with AES-GCM, under 16 or 32 bytes of key. The result is 28 bytes longer."""
        nonce = os.urandom(_NONCE_SIZE)
        self._count_cipher(len(data))
        return nonce + AESGCM(key).encrypt(nonce, data, None)

    def decrypt(self, key: bytes, data: bytes) -> bytes:
        """Undo `encrypt`, or refuse with INTEGRITY."""
        cipher = AESGCM(key)
        self._count_cipher(max(0, len(data) - _NONCE_SIZE - _CIPHER_BLOCK_SIZE))
        try:
            return cipher.decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], None)
        except (InvalidTag, ValueError):
            raise Refusal(Reason.INTEGRITY) from None

    def rsa_generate(self, bits: int = 2048) -> RsaKey:
        self._count_rsa("keygen", bits)
        return keys.new_rsa(bits)

    def rsa_encrypt(self, modulus: bytes, data: bytes) -> bytes:
        """Encrypt with TPM 1.2's OAEP; refuse with VALUE if that is no key, or too small a one."""
        self._count_oaep("encrypt", modulus)
        try:
            return public_rsa.tpm12_encrypt(modulus, data)
        except ValueError:
            raise Refusal(Reason.VALUE) from None

    def rsa_decrypt(self, key: RsaKey, data: bytes) -> bytes:
        """Undo `rsa_encrypt`, or refuse with INTEGRITY."""
        private = keys.rsa_private(key)
        self._count_oaep("decrypt", key.modulus)
        try:
            return private.decrypt(data, public_rsa.TPM12_OAEP)
        except ValueError:
            raise Refusal(Reason.INTEGRITY) from None

    def rsa_sign(self, key: RsaKey, message: bytes) -> bytes:
        """Hash with SHA-1 and sign as PKCS #1 v1.5 says, as a TPM 1.2 does."""
        self._count_hash("sha1", len(message))
        self._count_rsa("sign", 8 * len(key.modulus))
        return keys.rsa_private(key).sign(message, padding.PKCS1v15(), hashes.SHA1())

    def rsa_verify(self, modulus: bytes, message: bytes, signature: bytes) -> bool:
        self._count_hash("sha1", len(message))
        self._count_rsa("verify", 8 * len(modulus))
        return public_rsa.tpm12_verifies(modulus, message, signature)

    def generate(self, scheme: Scheme) -> SigningKey:
        """Make a key for ECDSA with P-256 and SHA-256, for Ed25519, or for ML-DSA-44."""
        self._count_scheme("keygen", scheme)
        return keys.new_signing_key(scheme)

    def sign(self, key: SigningKey, message: bytes) -> bytes:
        self._count_scheme("sign", key.scheme, message)
        return keys.sign(key, message)

    def verify(self, scheme: Scheme, public: bytes, message: bytes, signature: bytes) -> bool:
        self._count_scheme("verify", scheme, message)
        return keys.verifies(scheme, public, message, signature)

    def _count_hash(self, algorithm: Hash, size: int, times: int = 1) -> None:
        block_size = hashlib.new(algorithm).block_size
        self.ops[f"{algorithm}_block"] += times * ((size + block_size // 8) // block_size + 1)

    def _count_cipher(self, size: int) -> None:
        """One more block masks the tag."""
        self.ops["cipher_block"] += math.ceil(size / _CIPHER_BLOCK_SIZE) + 1

    def _count_rsa(self, action: str, bits: int) -> None:
        if bits not in _RSA_BITS:
            raise Refusal(Reason.VALUE)
        self.ops[f"rsa_{action}_{bits}"] += 1

    def _count_oaep(self, action: str, modulus: bytes) -> None:
        """RFC 8017, 7.1: the label's digest, and MGF1 for the two masks."""
        self._count_rsa(action, 8 * len(modulus))
        masked_size = len(modulus) - _SHA1_SIZE - 1
        self._count_hash("sha1", _SHA1_SIZE + 4, times=1 + math.ceil(masked_size / _SHA1_SIZE))
        self._count_hash("sha1", masked_size + 4)

    def _count_scheme(self, action: str, scheme: Scheme, message: bytes | None = None) -> None:
        if scheme == "mldsa44":  # its published times include the SHAKE of a short message
            self.ops[f"mldsa_{action}_44"] += 1
            return
        self.ops[f"ecc_{action}_{scheme}"] += 1
        if message is None:
            return
        if scheme == "p256":
            self._count_hash("sha256", len(message))
        else:  # RFC 8032, 5.1.6: a signer hashes the message for its nonce too
            self._count_hash("sha512", 64 + len(message), times=2 if action == "sign" else 1)

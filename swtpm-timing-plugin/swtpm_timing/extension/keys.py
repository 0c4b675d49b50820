"""Keys, and the cryptography behind the building blocks. Nothing here is metered."""

import functools
import secrets
from dataclasses import dataclass, field
from typing import Literal

import cryptography
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa, utils

from swtpm_timing.extension import mldsa
from swtpm_timing.tpm.public_rsa import EXPONENT

Scheme = Literal["p256", "ed25519", "mldsa44"]


_ECDSA = ec.ECDSA(hashes.SHA256())
_SECRET_SIZE = 32
_RELEASE = int(cryptography.__version__.partition(".")[0])  # Debian 12 has 38


@dataclass(frozen=True)
class RsaKey:
    """An RSA key as a TPM keeps it: the modulus and one of its primes."""

    modulus: bytes
    prime: bytes = field(repr=False)


@dataclass(frozen=True)
class SigningKey:
    """A key of one of the other schemes. `secret` has 32 bytes: a scalar or a seed."""

    scheme: Scheme
    secret: bytes = field(repr=False)

    @property
    def public(self) -> bytes:
        if self.scheme == "mldsa44":
            return _mldsa_keys(self.secret, mldsa.chosen)[0]
        key = _private(self).public_key()
        if isinstance(key, ec.EllipticCurvePublicKey):
            point = serialization.PublicFormat.UncompressedPoint
            return key.public_bytes(serialization.Encoding.X962, point)
        return key.public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw)


def new_rsa(bits: int) -> RsaKey:
    numbers = rsa.generate_private_key(EXPONENT, bits).private_numbers()
    return RsaKey(numbers.public_numbers.n.to_bytes(bits // 8), numbers.p.to_bytes(bits // 16))


@functools.lru_cache(maxsize=16)
def rsa_private(key: RsaKey) -> rsa.RSAPrivateKey:
    n, p = int.from_bytes(key.modulus), int.from_bytes(key.prime)
    q, remainder = divmod(n, p)
    if remainder:
        raise ValueError("the prime is no factor of the modulus")
    d = pow(EXPONENT, -1, (p - 1) * (q - 1))
    numbers = rsa.RSAPrivateNumbers(
        p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), rsa.RSAPublicNumbers(EXPONENT, n)
    )
    if _RELEASE < 39:
        return numbers.private_key()
    # Testing the primes again would take the host longer than a chip takes to sign.
    return numbers.private_key(unsafe_skip_rsa_key_validation=True)


def new_signing_key(scheme: Scheme) -> SigningKey:
    if scheme == "p256":
        scalar = ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value
        return SigningKey(scheme, scalar.to_bytes(_SECRET_SIZE))
    return SigningKey(scheme, secrets.token_bytes(_SECRET_SIZE))


def sign(key: SigningKey, message: bytes) -> bytes:
    if key.scheme == "mldsa44":
        packed = _mldsa_keys(key.secret, mldsa.chosen)[1]
        return mldsa.sign(mldsa.chosen, packed, message, secrets.token_bytes(mldsa.SEED_SIZE))
    private = _private(key)
    if isinstance(private, ec.EllipticCurvePrivateKey):
        halves = utils.decode_dss_signature(private.sign(message, _ECDSA))
        return b"".join(half.to_bytes(_SECRET_SIZE) for half in halves)
    return private.sign(message)


def verifies(scheme: Scheme, public: bytes, message: bytes, signature: bytes) -> bool:
    if scheme == "mldsa44":
        return mldsa.verifies(mldsa.chosen, public, message, signature)
    try:
        if scheme == "p256":
            r, s = map(int.from_bytes, (signature[:_SECRET_SIZE], signature[_SECRET_SIZE:]))
            point = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public)
            point.verify(utils.encode_dss_signature(r, s), message, _ECDSA)
            return len(signature) == 2 * _SECRET_SIZE
        ed25519.Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


@functools.lru_cache(maxsize=16)
def _private(key: SigningKey) -> ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey:
    if key.scheme == "p256":
        return ec.derive_private_key(int.from_bytes(key.secret), ec.SECP256R1())
    return ed25519.Ed25519PrivateKey.from_private_bytes(key.secret)


@functools.lru_cache(maxsize=16)
def _mldsa_keys(seed: bytes, variant: str) -> tuple[bytes, bytes]:
    return mldsa.generate(variant, seed)

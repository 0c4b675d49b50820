"""Keys, and the cryptography behind the building blocks. Nothing here is metered."""

import functools
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import cryptography
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa, utils

from swtpm_timing.errors import Error
from swtpm_timing.tpm.public_rsa import EXPONENT

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric import mldsa

Scheme = Literal["p256", "ed25519", "mldsa44"]


_ECDSA = ec.ECDSA(hashes.SHA256())
_SECRET_SIZE = 32
_RELEASE = int(cryptography.__version__.partition(".")[0])  # Debian 12 has 38
_MLDSA_RELEASE = 51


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


def mldsa_keys() -> "tuple[type[mldsa.MLDSA44PrivateKey], type[mldsa.MLDSA44PublicKey]]":
    """Return the classes of ML-DSA-44, or say why there are none."""
    if _RELEASE < _MLDSA_RELEASE:
        raise Error(
            f"ML-DSA needs cryptography {_MLDSA_RELEASE}, and this is {cryptography.__version__}:"
            " install swtpm-timing with pip"
        )
    from cryptography.hazmat.primitives.asymmetric import mldsa

    return mldsa.MLDSA44PrivateKey, mldsa.MLDSA44PublicKey


def new_signing_key(scheme: Scheme) -> SigningKey:
    if scheme == "p256":
        scalar = ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value
        return SigningKey(scheme, scalar.to_bytes(_SECRET_SIZE))
    return SigningKey(scheme, secrets.token_bytes(_SECRET_SIZE))


def sign(key: SigningKey, message: bytes) -> bytes:
    private = _private(key)
    if isinstance(private, ec.EllipticCurvePrivateKey):
        halves = utils.decode_dss_signature(private.sign(message, _ECDSA))
        return b"".join(half.to_bytes(_SECRET_SIZE) for half in halves)
    return private.sign(message)


def verifies(scheme: Scheme, public: bytes, message: bytes, signature: bytes) -> bool:
    try:
        if scheme == "p256":
            r, s = map(int.from_bytes, (signature[:_SECRET_SIZE], signature[_SECRET_SIZE:]))
            point = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public)
            point.verify(utils.encode_dss_signature(r, s), message, _ECDSA)
            return len(signature) == 2 * _SECRET_SIZE
        kind = ed25519.Ed25519PublicKey if scheme == "ed25519" else mldsa_keys()[1]
        kind.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


@functools.lru_cache(maxsize=16)
def _private(
    key: SigningKey,
) -> "ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey | mldsa.MLDSA44PrivateKey":
    if key.scheme == "p256":
        return ec.derive_private_key(int.from_bytes(key.secret), ec.SECP256R1())
    if key.scheme == "ed25519":
        return ed25519.Ed25519PrivateKey.from_private_bytes(key.secret)
    return mldsa_keys()[0].from_seed_bytes(key.secret)

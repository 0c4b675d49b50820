"""Keys, and the cryptography behind the building blocks. Nothing here is metered."""

import ctypes
import functools
import secrets
from ctypes import c_char_p, c_size_t
from dataclasses import dataclass, field
from typing import Literal

import cryptography
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa, utils

from swtpm_timing._support import paths
from swtpm_timing.tpm.public_rsa import EXPONENT

PLAIN = "plain"
SEED_SIZE, PUBLIC_SIZE, PRIVATE_SIZE, SIGNATURE_SIZE = 32, 1312, 2560, 2420

chosen = PLAIN
"""The variant that the TPM's profile asks for. The runner sets it before each command."""


Scheme = Literal["p256", "ed25519", "mldsa44"]


_ECDSA = ec.ECDSA(hashes.SHA256())
_SECRET_SIZE = 32
_RELEASE = int(cryptography.__version__.partition(".")[0])  # Debian 12 has 38


@functools.cache
def _library(variant: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(paths.MLDSA_LIBRARIES[variant]))
    library.mldsa_generate.argtypes = [c_char_p] * 3
    library.mldsa_sign.argtypes = [c_char_p, c_char_p, c_char_p, c_size_t, c_char_p]
    library.mldsa_verify.argtypes = [c_char_p, c_size_t] * 3
    library.mldsa_generate.restype = library.mldsa_sign.restype = None
    library.mldsa_verify.restype = ctypes.c_bool
    return library


def generate(variant: str, seed: bytes) -> tuple[bytes, bytes]:
    """Return the public key and the private key."""
    if len(seed) != SEED_SIZE:
        raise ValueError(f"a seed has {SEED_SIZE} bytes")
    public, private = map(ctypes.create_string_buffer, (PUBLIC_SIZE, PRIVATE_SIZE))
    _library(variant).mldsa_generate(public, private, seed)
    return public.raw, private.raw


def mldsa_sign(variant: str, private: bytes, message: bytes, random: bytes) -> bytes:
    if (len(private), len(random)) != (PRIVATE_SIZE, SEED_SIZE):
        raise ValueError("the private key or the randomness has a wrong size")
    signature = ctypes.create_string_buffer(SIGNATURE_SIZE)
    _library(variant).mldsa_sign(signature, private, bytes(message), len(message), random)
    return signature.raw


def mldsa_verifies(variant: str, public: bytes, message: bytes, signature: bytes) -> bool:
    parts = (part for whole in (public, message, signature) for part in (bytes(whole), len(whole)))
    return bool(_library(variant).mldsa_verify(*parts))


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
            return _mldsa_keys(self.secret, chosen)[0]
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
        packed = _mldsa_keys(key.secret, chosen)[1]
        return mldsa_sign(chosen, packed, message, secrets.token_bytes(SEED_SIZE))
    private = _private(key)
    if isinstance(private, ec.EllipticCurvePrivateKey):
        halves = utils.decode_dss_signature(private.sign(message, _ECDSA))
        return b"".join(half.to_bytes(_SECRET_SIZE) for half in halves)
    return private.sign(message)


def verifies(scheme: Scheme, public: bytes, message: bytes, signature: bytes) -> bool:
    if scheme == "mldsa44":
        return mldsa_verifies(chosen, public, message, signature)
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
    return generate(variant, seed)

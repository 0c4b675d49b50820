"""What passes between a guest and those who check it. None of it is trusted until verified."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import rsa

from swtpm_timing.errors import Refused
from swtpm_timing.tpm import public_rsa

MAX_REPLY_BYTES = 1 << 16

_MIN_KEY_BITS, _MAX_KEY_BITS = 2048, 4096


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

"""A client for the `post-quantum` extension, and the verifier of an attestation that uses it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from swtpm_timing.errors import Refused
from swtpm_timing.extension.keys import Scheme, verifies
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm2 import Tpm2, sized
from swtpm_timing.tpm.wire import Reader, u8


class Code(IntEnum):
    CREATE = 0x20000300
    DELETE = 0x20000301
    SIGN = 0x20000302
    VERIFY = 0x20000303
    QUOTE = 0x20000304


class Algorithm(IntEnum):
    ECDSA = 1
    MLDSA = 2
    HYBRID = 3

    @property
    def schemes(self) -> list[Scheme]:
        if self is Algorithm.ECDSA:
            return ["p256"]
        return ["mldsa44"] if self is Algorithm.MLDSA else ["ed25519", "mldsa44"]


@dataclass(frozen=True)
class Key:
    """`publics`, like a signature, has one part for each of the algorithm's schemes."""

    algorithm: Algorithm
    handle: int
    publics: list[bytes]


@dataclass(frozen=True)
class Quote:
    pcr_digest: bytes
    signature: list[bytes]


class PostQuantumTpm:
    def __init__(self, connection: Connection) -> None:
        self.tpm = Tpm2(connection)

    def create(self, algorithm: Algorithm) -> Key:
        reply = self.tpm.call(Code.CREATE, u8(algorithm))
        return Key(algorithm, reply.number(4), _parts(reply, algorithm))

    def delete(self, key: Key) -> None:
        self.tpm.call(Code.DELETE, handles=[key.handle])

    def sign(self, key: Key, digest: bytes) -> list[bytes]:
        return _parts(self.tpm.call(Code.SIGN, sized(digest), handles=[key.handle]), key.algorithm)

    def verify(self, key: Key, digest: bytes, signature: Sequence[bytes]) -> None:
        """Raise `TpmError` unless the TPM accepts the signature. It needs only the public key."""
        halves = zip(key.publics, signature, strict=True)
        fields = b"".join(sized(public) + sized(half) for public, half in halves)
        self.tpm.call(Code.VERIFY, u8(key.algorithm) + sized(digest) + fields)

    def quote(self, key: Key, nonce: bytes, pcrs: Sequence[int]) -> Quote:
        reply = self.tpm.call(Code.QUOTE, sized(nonce) + _selection(pcrs), handles=[key.handle])
        return Quote(reply.take(32), _parts(reply, key.algorithm))


def check_quote(key: Key, nonce: bytes, expected: Mapping[int, bytes], quote: Quote) -> None:
    """Raise `Refused` unless every half of the key vouches that the PCRs are as expected now."""
    message = b"QUOT" + u8(key.algorithm) + _selection(list(expected)) + quote.pcr_digest + nonce
    if len(quote.signature) != len(key.publics):
        raise Refused("the signature lacks a half")
    for scheme, public, half in zip(
        key.algorithm.schemes, key.publics, quote.signature, strict=True
    ):
        if not verifies(scheme, public, message, half):
            raise Refused(f"the {scheme} signature does not verify")
    values = b"".join(expected[pcr] for pcr in sorted(expected))
    if hashlib.sha256(values).digest() != quote.pcr_digest:
        raise Refused("the PCRs are not as expected")


def _parts(reply: Reader, algorithm: Algorithm) -> list[bytes]:
    return [reply.sized(2) for _ in algorithm.schemes]


def _selection(pcrs: Sequence[int]) -> bytes:
    return sum(1 << pcr for pcr in set(pcrs)).to_bytes(3, "little")

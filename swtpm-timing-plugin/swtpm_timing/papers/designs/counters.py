"""Virtual monotonic counters (Sarmenta et al., STC 2006): what both schemes offer."""

import random
from dataclasses import dataclass
from typing import Protocol, TypeVar

Certificate = TypeVar("Certificate")
_Made_co = TypeVar("_Made_co", covariant=True)
_Checked_contra = TypeVar("_Checked_contra", contravariant=True)

NONCE_SIZE = 20


def zipf_requests(counters: int, length: int, seed: int) -> list[int]:
    """Pick counters, the kth with a weight of 1/k. The paper does not state its exponent."""
    weights = [1 / rank for rank in range(1, counters + 1)]
    return random.Random(seed).choices(range(counters), weights, k=length)


@dataclass(frozen=True)
class Reading:
    """A counter's proven value, and what it becomes if no other increment comes first."""

    value: int
    next_value: int


class Counters(Protocol[_Made_co]):
    """The buyer's side: a TPM, and what its untrusted host keeps for it."""

    def read(self, counter: int, nonce: bytes) -> _Made_co: ...

    def increment(self, counter: int, nonce: bytes) -> _Made_co: ...


class Verifier(Protocol[_Checked_contra]):
    """Anyone else's side. Each method raises `Refused` unless the certificate holds."""

    def read(self, counter: int, nonce: bytes, certificate: _Checked_contra) -> Reading: ...

    def increment(self, counter: int, nonce: bytes, certificate: _Checked_contra) -> int: ...

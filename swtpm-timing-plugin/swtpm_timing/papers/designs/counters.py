"""Virtual monotonic counters (Sarmenta et al., STC 2006), by a log and by a hash tree.

A virtual counter's value is what the physical one became at its latest increment. To prove it, the
host shows that increment and every later one, each of which the TPM signed for another counter.
"""

import hashlib
import random
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from swtpm_timing.errors import Refused
from swtpm_timing.tpm import public_rsa, tpm12
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm12 import WELL_KNOWN_SECRET, KeyBlob, Ordinal, Tpm12, sized
from swtpm_timing.tpm.wire import u8, u16, u32

Certificate = TypeVar("Certificate")
_Made_co = TypeVar("_Made_co", covariant=True)
_Checked_contra = TypeVar("_Checked_contra", contravariant=True)

NONCE_SIZE = 20


# A key that cannot migrate and needs no authorisation. libtpms lets no identity key sign a session.
# Its scheme, TPM_SS_RSASSAPKCS1v15_INFO, keeps TPM_Sign from forging a session's signature.
_SIGNING_KEY = (
    bytes.fromhex("01010000 0010 00000000 00")
    + (u32(1) + u16(1) + u16(4) + sized(u32(2048) + u32(2) + u32(0)))
    + 3 * sized(b"")
)


HASH_TREE_KEY, EXECUTE_HASH_TREE = 0x20000200, 0x20000201

_READ, _INCREMENT = 0, 1
_NODE_SIZE = 20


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


@dataclass(frozen=True)
class Entry:
    """One signed read or increment of the physical counter, on behalf of a virtual one."""

    counter: int
    nonce: bytes
    log: tpm12.Log

    @property
    def physical(self) -> int:
        return int.from_bytes(self.log.output[-4:])


@dataclass(frozen=True)
class LogCertificate:
    """`history` is empty for an increment."""

    latest: Entry
    history: tuple[Entry, ...] = ()

    @property
    def size(self) -> int:
        return (1 + len(self.history)) * (4 + len(self.latest.nonce) + self.latest.log.size)


def _anti_replay(counter: int, nonce: bytes) -> bytes:
    return hashlib.sha1(u32(counter) + nonce).digest()


@dataclass
class LogVerifier:
    """It remembers the increments that it has checked, as a merchant would."""

    modulus: bytes
    physical_id: int
    _checked: set[Entry] = field(default_factory=set, init=False)

    def read(self, counter: int, nonce: bytes, certificate: LogCertificate) -> Reading:
        now = self._check_fresh(Ordinal.READ_COUNTER, counter, nonce, certificate.latest)
        history = certificate.history
        if not history or history[0].counter != counter:
            raise Refused("the log does not begin with this counter's increment")
        first = history[0].physical
        if now - first + 1 != len(history) or any(
            entry.physical != first + place for place, entry in enumerate(history)
        ):
            raise Refused("the log has a gap")
        if any(entry.counter == counter for entry in history[1:]):
            raise Refused("the counter was incremented again later in the log")
        for entry in set(history) - self._checked:
            self._check(Ordinal.INCREMENT_COUNTER, entry)
            self._checked.add(entry)
        return Reading(first, now + 1)

    def increment(self, counter: int, nonce: bytes, certificate: LogCertificate) -> int:
        return self._check_fresh(Ordinal.INCREMENT_COUNTER, counter, nonce, certificate.latest)

    def _check_fresh(self, ordinal: int, counter: int, nonce: bytes, entry: Entry) -> int:
        if (entry.counter, entry.nonce) != (counter, nonce):
            raise Refused("the certificate answers another request")
        self._check(ordinal, entry)
        return entry.physical

    def _check(self, ordinal: int, entry: Entry) -> None:
        anti_replay = _anti_replay(entry.counter, entry.nonce)
        message = entry.log.signed_message(ordinal, u32(self.physical_id), anti_replay)
        if not public_rsa.tpm12_verifies(self.modulus, message, entry.log.signature):
            raise Refused("the TPM did not sign this certificate")


@dataclass(frozen=True)
class LogSetup:
    """A signing key and a physical counter, made once on a TPM that has an owner."""

    key: KeyBlob
    physical_id: int

    @classmethod
    def create(cls, connection: Connection) -> "LogSetup":
        tpm = Tpm12(connection)
        session = tpm.osap(tpm.srk)
        request = 2 * session.hide(WELL_KNOWN_SECRET) + _SIGNING_KEY
        reply = tpm.call(Ordinal.CREATE_WRAP_KEY, request, [tpm.srk.handle], [session])
        session = tpm.osap()
        request = session.hide(WELL_KNOWN_SECRET) + b"VIRT"
        physical_id = tpm.call(Ordinal.CREATE_COUNTER, request, sessions=[session]).number(4)
        return cls(KeyBlob.parse(reply.rest), physical_id)


class LogCounters:
    """Any number of counters. A first increment creates one."""

    def __init__(self, connection: Connection, setup: LogSetup) -> None:
        self.tpm = Tpm12(connection)
        self.key = self.tpm.load_key(setup.key)
        self.physical_id = setup.physical_id
        self.verifier = LogVerifier(setup.key.modulus, setup.physical_id)
        self.log: list[Entry] = []
        self.places: dict[int, int] = {}  # of each counter's latest increment in the log

    def read(self, counter: int, nonce: bytes) -> LogCertificate:
        history = tuple(self.log[self.places.get(counter, len(self.log)) :])
        return LogCertificate(self._run(Ordinal.READ_COUNTER, counter, nonce), history)

    def increment(self, counter: int, nonce: bytes) -> LogCertificate:
        entry = self._run(Ordinal.INCREMENT_COUNTER, counter, nonce)
        self.places[counter] = len(self.log)
        self.log.append(entry)
        return LogCertificate(entry)

    def _run(self, ordinal: int, counter: int, nonce: bytes) -> Entry:
        authorization = self.tpm.oiap() if ordinal == Ordinal.INCREMENT_COUNTER else None
        log = tpm12.run_logged(
            self.tpm,
            ordinal,
            u32(self.physical_id),
            authorization,
            self.key.handle,
            _anti_replay(counter, nonce),
        )
        return Entry(counter, nonce, log)


@dataclass(frozen=True)
class TreeCertificate:
    value: int
    signature: bytes

    @property
    def size(self) -> int:
        return 4 + len(self.signature)


@dataclass(frozen=True)
class TreeVerifier:
    modulus: bytes
    depth: int

    def read(self, counter: int, nonce: bytes, certificate: TreeCertificate) -> Reading:
        value = self._check(_READ, counter, nonce, certificate)
        return Reading(value, value + 1)

    def increment(self, counter: int, nonce: bytes, certificate: TreeCertificate) -> int:
        return self._check(_INCREMENT, counter, nonce, certificate)

    def _check(self, mode: int, counter: int, nonce: bytes, certificate: TreeCertificate) -> int:
        statement = b"TREE" + u8(mode) + u8(self.depth) + u32(counter) + u32(certificate.value)
        if not public_rsa.tpm12_verifies(self.modulus, statement + nonce, certificate.signature):
            raise Refused("the TPM did not sign this certificate")
        return certificate.value


class TreeCounters:
    """A tree with room for `count` counters, which this TPM must not have used before.

    `nodes` is a heap: the root is node 1, and the leaves fill its second half.
    """

    def __init__(self, connection: Connection, count: int) -> None:
        self.tpm = Tpm12(connection)
        self.depth = max(1, (count - 1).bit_length())
        self.verifier = TreeVerifier(self.tpm.call(HASH_TREE_KEY).sized(4), self.depth)
        self.nodes = [bytes(_NODE_SIZE)] * (2 << self.depth)
        for node in reversed(range(1, 1 << self.depth)):
            self._rehash(node)

    def read(self, counter: int, nonce: bytes) -> TreeCertificate:
        return self._execute(_READ, counter, nonce)

    def increment(self, counter: int, nonce: bytes) -> TreeCertificate:
        certificate = self._execute(_INCREMENT, counter, nonce)
        node = (1 << self.depth) + counter
        self.nodes[node] = certificate.value.to_bytes(_NODE_SIZE)
        while node := node // 2:
            self._rehash(node)
        return certificate

    def _rehash(self, node: int) -> None:
        self.nodes[node] = hashlib.sha1(self.nodes[2 * node] + self.nodes[2 * node + 1]).digest()

    def _execute(self, mode: int, counter: int, nonce: bytes) -> TreeCertificate:
        leaf = (1 << self.depth) + counter
        siblings = b"".join(self.nodes[leaf >> level ^ 1] for level in range(self.depth))
        request = u8(mode) + u8(self.depth) + u32(counter) + self.nodes[leaf][-4:] + nonce
        reply = self.tpm.call(EXECUTE_HASH_TREE, request + siblings)
        return TreeCertificate(reply.number(4), reply.sized(4))

"""Counters as the leaves of a Merkle tree, on a TPM 1.2 with the `hash-tree` extension."""

import hashlib
from dataclasses import dataclass

from swtpm_timing.errors import Refused
from swtpm_timing.papers.designs.counters import Reading
from swtpm_timing.tpm import public_rsa
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import u8, u32

HASH_TREE_KEY, EXECUTE_HASH_TREE = 0x20000200, 0x20000201

_READ, _INCREMENT = 0, 1
_NODE_SIZE = 20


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

"""TPM_ExecuteHashTree: virtual monotonic counters, after Sarmenta et al. (STC 2006).

The host keeps a Merkle tree whose leaves are counters, and the TPM keeps its root. There is one
tree of each depth, with every counter at 0 to begin with, and no command that resets one.
"""

import hashlib

from swtpm_timing.extension import Extension, Reason, Refusal, Request, RsaKey, Tpm
from swtpm_timing.tpm.tpm12 import sized
from swtpm_timing.tpm.wire import u8, u32

extension = Extension("1.2")

DIGEST = 20
MAX_DEPTH = 32
MAX_VALUE = 0xFFFFFFFF
READ, INCREMENT = 0, 1
BAD_COUNTER = 0x45

# Constants in a chip's ROM, and so not metered.
EMPTY_ROOTS = [bytes(DIGEST)]
for _ in range(MAX_DEPTH):
    EMPTY_ROOTS.append(hashlib.sha1(2 * EMPTY_ROOTS[-1]).digest())


def root_of(tpm: Tpm, counter: int, value: int, siblings: list[bytes]) -> bytes:
    """A leaf is its counter's value. The depth is fixed, so no node can pass for a leaf."""
    node = value.to_bytes(DIGEST)
    for level, sibling in enumerate(siblings):
        node = tpm.hash("sha1", sibling + node if counter >> level & 1 else node + sibling)
    return node


@extension.command(0x20000200, "TPM_HashTreeKey")
def identity(tpm: Tpm, request: Request) -> bytes:
    """Return the modulus of the key that signs certificates, making it the first time."""
    request.end()
    if "modulus" not in tpm.persistent:
        key = tpm.rsa_generate()
        tpm.persistent.update(modulus=key.modulus, prime=key.prime)
    return sized(tpm.persistent["modulus"])


@extension.command(0x20000201, "TPM_ExecuteHashTree")
def execute(tpm: Tpm, request: Request) -> bytes:
    """Check a counter's path, read or increment it, and sign for its value."""
    mode, depth = request.number(1), request.number(1)
    counter, value, nonce = request.number(4), request.number(4), request.take(DIGEST)
    siblings = [request.take(DIGEST) for _ in range(depth)]
    request.end()
    if mode not in (READ, INCREMENT) or not 1 <= depth <= MAX_DEPTH or counter >> depth:
        raise Refusal(Reason.VALUE)
    if "modulus" not in tpm.persistent:
        raise Refusal(Reason.HANDLE)
    root = tpm.persistent.get(f"root {depth}", EMPTY_ROOTS[depth])
    if root_of(tpm, counter, value, siblings) != root or value + mode > MAX_VALUE:
        raise Refusal(BAD_COUNTER)
    if mode == INCREMENT:
        value += 1
        tpm.persistent[f"root {depth}"] = root_of(tpm, counter, value, siblings)
    key = RsaKey(tpm.persistent["modulus"], tpm.persistent["prime"])
    statement = b"TREE" + u8(mode) + u8(depth) + u32(counter) + u32(value) + nonce
    return u32(value) + sized(tpm.rsa_sign(key, statement))

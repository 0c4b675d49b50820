"""Signatures and quotes with ML-DSA-44, alone or with Ed25519, after Rampazzo et al.

ECDSA is here too, so that the three are compared through the same commands. A hybrid verification
carries a key of 1,344 bytes and a signature of 2,484, and QEMU's CRB interface takes 3,968: so, as
with TPM2_Sign, what is signed is at most a digest.
"""

from swtpm_timing.extension import Extension, Reason, Refusal, Request, Scheme, SigningKey, Tpm
from swtpm_timing.tpm.tpm2 import SHA256, Code, sized
from swtpm_timing.tpm.wire import u8, u32

extension = Extension("2.0")

ALGORITHMS: dict[int, tuple[Scheme, ...]] = {
    1: ("p256",),
    2: ("mldsa44",),
    3: ("ed25519", "mldsa44"),
}
KEY_SLOTS = 16
SECRET_SIZE = 32
MAX_DIGEST_SIZE = 64
PCR_COUNT = 24


def schemes_of(algorithm: int) -> tuple[Scheme, ...]:
    if algorithm not in ALGORITHMS:
        raise Refusal(Reason.VALUE)
    return ALGORITHMS[algorithm]


def digest_from(request: Request) -> bytes:
    digest = request.sized(2)
    if len(digest) > MAX_DIGEST_SIZE:
        raise Refusal(Reason.SIZE)
    return digest


def signed(tpm: Tpm, handle: int, purpose: bytes, content: bytes) -> bytes:
    """Each half signs the algorithm and purpose too: none passes alone, or as a quote."""
    if f"key {handle}" not in tpm.persistent:
        raise Refusal(Reason.HANDLE)
    slot = Request(tpm.persistent[f"key {handle}"])
    algorithm = slot.number(1)
    keys = [SigningKey(scheme, slot.take(SECRET_SIZE)) for scheme in schemes_of(algorithm)]
    return b"".join(sized(tpm.sign(key, purpose + u8(algorithm) + content)) for key in keys)


@extension.command(0x20000300, "TPM2_PQ_Create")
def create(tpm: Tpm, request: Request) -> bytes:
    """Make a key that stays in the TPM. Return its handle, and each half's public key."""
    algorithm = request.number(1)
    request.end()
    free = [handle for handle in range(1, KEY_SLOTS + 1) if f"key {handle}" not in tpm.persistent]
    if not free:
        raise Refusal(Reason.SPACE)
    keys = [tpm.generate(scheme) for scheme in schemes_of(algorithm)]
    tpm.persistent[f"key {free[0]}"] = u8(algorithm) + b"".join(key.secret for key in keys)
    return u32(free[0]) + b"".join(sized(key.public) for key in keys)


@extension.command(0x20000301, "TPM2_PQ_Delete")
def delete(tpm: Tpm, request: Request) -> bytes:
    if tpm.persistent.pop(f"key {request.number(4)}", None) is None:
        raise Refusal(Reason.HANDLE)
    return b""


@extension.command(0x20000302, "TPM2_PQ_Sign")
def sign(tpm: Tpm, request: Request) -> bytes:
    handle, digest = request.number(4), digest_from(request)
    request.end()
    return signed(tpm, handle, b"SIGN", digest)


@extension.command(0x20000303, "TPM2_PQ_Verify")
def verify(tpm: Tpm, request: Request) -> bytes:
    algorithm, digest = request.number(1), digest_from(request)
    halves = [(scheme, request.sized(2), request.sized(2)) for scheme in schemes_of(algorithm)]
    request.end()
    for scheme, public, signature in halves:
        if not tpm.verify(scheme, public, b"SIGN" + u8(algorithm) + digest, signature):
            raise Refusal(Reason.SIGNATURE)
    return b""


def read_pcr(tpm: Tpm, pcr: int) -> bytes:
    reply = tpm.call(Code.PCR_Read, u32(1) + SHA256 + u8(3) + (1 << pcr).to_bytes(3, "little"))
    reply.take(14)  # the update counter and the selection
    if reply.number(4) != 1:  # the TPM has no SHA-256 bank
        raise Refusal(Reason.VALUE)
    return reply.sized(2)


@extension.command(0x20000304, "TPM2_PQ_Quote")
def quote(tpm: Tpm, request: Request) -> bytes:
    """Sign a nonce and the digest of the SHA-256 PCRs that a bit map selects."""
    handle, nonce, selection = request.number(4), digest_from(request), request.take(3)
    request.end()
    chosen = int.from_bytes(selection, "little")
    values = b"".join(read_pcr(tpm, pcr) for pcr in range(PCR_COUNT) if chosen >> pcr & 1)
    digest = tpm.hash("sha256", values)
    return digest + signed(tpm, handle, b"QUOT", selection + digest + nonce)

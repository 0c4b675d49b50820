"""What a TPM 2.0 profile says of the work that nobody timed, and that its ops alone misprice."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from swtpm_timing.measuring.fitting.least_squares import HMAC_PER_COMMAND, Merged
from swtpm_timing.measuring.fitting.observations import Observation
from swtpm_timing.measuring.fitting.rounding import rounded
from swtpm_timing.pricing import Pricer, Work
from swtpm_timing.profiles import CommandTime, Cost, gaps

_HEADER_BYTES = 10
_MANY_BYTES = 256

# The work of TPM2_Create for an HMAC key, less the command itself.
_WRAPPING = {"in_byte": 57, "out_byte": 452, "cipher_block": 7, "hmac": 4, "sha256_block": 24}

_CIPHERING = ("TPM2_EncryptDecrypt", "TPM2_Context")

_SELF_TEST = ("hmac", "rsa_sign_2048", "rsa_verify_2048", "ecc_sign_p256", "ecc_verify_p256")

# Where these were timed with several algorithms, the chip most likely lacks the others.
_BY_ALGORITHM = ("TPM2_Create", "TPM2_Hash", "TPM2_Sign", "TPM2_VerifySignature")

_UNTIMED = "an algorithm that the chip lacks, or that was not timed: priced by its work alone"


def merged_ops(groups: Sequence[Sequence[Observation]]) -> Merged:
    """Return the ops that no test times for their own sake, given the tests of each variant."""
    works = [group[0].work for group in groups]
    merged: dict[str, tuple[str, float]] = {}
    if not any(work.variant == "sha512" for work in works):
        merged["sha512_block"] = "sha256_block", 1
    if not any(work.command.startswith(_CIPHERING) for work in works):
        merged["cipher_block"] = "sha256_block", 1 / 4
    if not any(len({o.work.out_bytes // _MANY_BYTES for o in group}) > 1 for group in groups):
        merged["out_byte"] = "in_byte", 1
    return merged


def costs(known: Mapping[str, Cost]) -> dict[str, Cost]:
    """Return the costs to use unless they were fitted."""
    source = f"{HMAC_PER_COMMAND} times an empty command, the median of TPMScan's chips"
    assumed = {"hmac": _scaled(known["command"], HMAC_PER_COMMAND, "assumed", source)}
    if block := known.get("sha256_block"):
        source = "libtpms's hash for tickets and contexts, for which the chip would use SHA-256"
        assumed["sha512_block"] = _scaled(block, 1, block.basis, source)
    filled = gaps.filled({**assumed, **known})
    wrapping_ms = sum(count * filled[op].time_ms for op, count in _WRAPPING.items())
    source = "not timed: taken to last as long as wrapping an object on this chip"
    return assumed | {"nv_write": Cost(rounded(wrapping_ms, 4), "assumed", source)}


def _scaled(cost: Cost, factor: float, basis: str, source: str) -> Cost:
    return Cost(rounded(factor * cost.time_ms, 4), basis, source)


def commands(timed: Mapping[tuple[str, str], CommandTime], pricer: Pricer) -> Iterator[CommandTime]:
    """Yield the commands to state unless they were timed. `pricer` knows only the costs."""

    def priced(work: Work, basis: str, source: str, like: Work | None = None) -> CommandTime:
        return CommandTime(work, Cost(rounded(pricer.charge(like or work).time_ms), basis, source))

    variants = Counter(command for command, _ in timed)
    for command in (*(c for c in _BY_ALGORITHM if variants[c] > 1), "TPM2_EncryptDecrypt"):
        yield priced(_empty(command), "assumed", _UNTIMED)
    for digest in ("sha384", "sha512"):
        if ("TPM2_Hash", digest) not in timed:
            yield priced(_empty("TPM2_SequenceUpdate", digest), "assumed", _UNTIMED)
    for command, variant in timed:
        if command == "TPM2_Sign" and not variant.endswith(":ecdaa"):
            source = "a scheme that the chip signs with: priced by its work alone"
            basis = "assumed" if timed[command, variant].cost.basis == "assumed" else "derived"
            yield priced(_empty("TPM2_VerifySignature", variant), basis, source)
    full_test = _empty("TPM2_SelfTest", "full")
    source = "not timed: taken to be an HMAC, and a signature and its check with RSA and with ECC"
    yield priced(full_test, "assumed", source, replace(full_test, ops=dict.fromkeys(_SELF_TEST, 1)))


def _empty(command: str, variant: str = "") -> Work:
    return Work(command, _HEADER_BYTES, _HEADER_BYTES, {}, variant)

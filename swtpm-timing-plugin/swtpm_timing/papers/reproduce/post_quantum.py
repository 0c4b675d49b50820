"""Table 2 of Rampazzo et al.: ECC beside ML-DSA and a hybrid, each fast and with little memory."""

import os
import statistics
from dataclasses import dataclass, replace

from swtpm_timing import profiles, traces
from swtpm_timing._support import measurements
from swtpm_timing.errors import Error
from swtpm_timing.options import Options
from swtpm_timing.papers.designs.post_quantum import Algorithm, PostQuantumTpm
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.wire import TpmError
from swtpm_timing.traces.repricing import reprice

VARIANTS = {
    "ECC": (Algorithm.ECDSA, "mldsa-fast"),
    "ML-DSA": (Algorithm.MLDSA, "mldsa-fast"),
    "ML-DSA_opt": (Algorithm.MLDSA, "mldsa-on-demand"),
    "H-ML-DSA": (Algorithm.HYBRID, "mldsa-fast"),
    "H-ML-DSA_opt": (Algorithm.HYBRID, "mldsa-on-demand"),
}
REAL_CHIP = "mldsa-qvault"

_COMMANDS = {"create": "TPM2_PQ_Create", "sign": "TPM2_PQ_Sign", "verify": "TPM2_PQ_Verify"}
_RC_MEMORY = 0x904
_DRAWS = 1000


@dataclass(frozen=True)
class Row:
    """`real_chip_ms` is the mean under the profile of the one chip that has ML-DSA."""

    variant: str
    operation: str
    mean_ms: float
    p99_ms: float
    real_chip_ms: float
    in_bytes: int
    out_bytes: int
    memory_kib: float
    paper_kib: float


@dataclass(frozen=True)
class Needs:
    """A TPM with `least_ram_bytes` ran all three operations, and one with a byte less did not."""

    variant: str
    profile: str
    public_key_bytes: int
    signature_bytes: int
    least_ram_bytes: int
    paper_peak_bytes: int


def measure() -> tuple[list[Row], list[Needs]]:
    paper = measurements.figures("rampazzo-hybrid-mldsa")
    real_chip = profiles.find(REAL_CHIP)
    rows, needs = [], []
    for variant, (algorithm, name) in VARIANTS.items():
        chip = profiles.find(name)
        records, key_size, signature_size = _run(chip, algorithm)
        sizes = []
        for operation, command in _COMMANDS.items():
            record = next(one for one in records if one.command == command)
            sizes.append(max(chip.memory[op].size_bytes for op in record.ops if op in chip.memory))
            draws = [one.charged_ms for one in reprice([record] * _DRAWS, chip, Options())]
            rows.append(
                Row(
                    variant,
                    operation,
                    _mean_ms(record, chip),
                    statistics.quantiles(draws, n=100)[-1],
                    _mean_ms(record, real_chip),
                    record.in_bytes,
                    record.out_bytes,
                    sizes[-1] / 1024,
                    paper[variant][operation],
                )
            )
        least = max(sizes)
        if not _runs_in(least, chip, algorithm) or _runs_in(least - 1, chip, algorithm):
            raise Error(f"{variant} does not need the {least} bytes that {name} gives it")
        peak = round(1024 * max(paper[variant].values()))
        needs.append(Needs(variant, name, key_size, signature_size, least, peak))
    return rows, needs


def _run(chip: Profile, algorithm: Algorithm) -> tuple[list[traces.Record], int, int]:
    """Create, sign and verify. Return the trace, and the sizes of the key and the signature."""
    with swtpm.started("2.0", chip, Options(mode="account"), extensions=["post-quantum"]) as timed:
        tpm, digest = PostQuantumTpm(timed.connection), os.urandom(32)
        key = tpm.create(algorithm)
        signature = tpm.sign(key, digest)
        tpm.verify(key, digest, signature)
        return timed.records(), sum(map(len, key.publics)), sum(map(len, signature))


def _runs_in(ram_bytes: int, chip: Profile, algorithm: Algorithm) -> bool:
    try:
        _run(replace(chip, ram_bytes=ram_bytes), algorithm)
    except TpmError as error:
        if error.rc != _RC_MEMORY:
            raise
        return False
    return True


def _mean_ms(record: traces.Record, chip: Profile) -> float:
    return next(reprice([record], chip, Options(variance="mean"))).charged_ms

"""Table 2 of Rampazzo et al.: memory, time and sizes of ECC, ML-DSA and their hybrid."""

import os
import platform
import re
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from swtpm_timing import profiles, traces
from swtpm_timing._support import paths, processes
from swtpm_timing.errors import Error
from swtpm_timing.options import Options
from swtpm_timing.papers.designs.post_quantum import Algorithm, PostQuantumTpm
from swtpm_timing.profiles import Profile, store
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.wire import TpmError
from swtpm_timing.traces.repricing import reprice

RECORDED = store.FOLDER / "mldsa-memory.json"

_MASSIF = ("--tool=massif", "--stacks=yes", "--peak-inaccuracy=0", "--depth=1", "--quiet")


# The paper's names, and two in its manner for the variant that it lacks.
_VARIANTS = {
    "ECC": ("p256", None),
    "ML-DSA": ("mldsa", "plain"),
    "ML-DSA_opt": ("mldsa", "on-demand"),
    "ML-DSA_smallest": ("mldsa", "smallest"),
    "H-ML-DSA": ("hybrid", "plain"),
    "H-ML-DSA_opt": ("hybrid", "on-demand"),
    "H-ML-DSA_smallest": ("hybrid", "smallest"),
}
_OPERATIONS = ("create", "sign", "verify")
_SLOWER_PERCENT = 10.0

RULE = "A saving holds within a fifth of the paper's, and a cost at up to twice the paper's."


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


class Measurement(msgspec.Struct, frozen=True):
    """The peak of stack and heap in one operation, without its keys, message and signature."""

    scheme: str  # p256, ed25519, mldsa or hybrid
    variant: str | None  # of ML-DSA
    operation: str
    peak_bytes: int
    host_us: float


class Measured(msgspec.Struct, frozen=True):
    machine: str
    figures: list[Measurement]

    def of(self, scheme: str, variant: str | None, operation: str) -> Measurement:
        wanted = scheme, variant, operation
        return next(f for f in self.figures if (f.scheme, f.variant, f.operation) == wanted)


def can_measure() -> bool:
    return bool(shutil.which("valgrind"))


def recorded() -> Measured:
    return msgspec.json.decode(RECORDED.read_bytes(), type=Measured)


def measure_memory() -> Measured:
    if not can_measure():
        raise Error("memory is measured by Valgrind: install the package valgrind")
    with tempfile.TemporaryDirectory() as folder:
        pids = _run_measurer("memory", "valgrind", *_MASSIF, f"--massif-out-file={folder}/%p")
        peaks = {
            key: [_peak_bytes(Path(folder, pid)) for pid in pair.split(",")]
            for key, pair in pids.items()
        }
    variants = {path.name: variant for variant, path in paths.MLDSA_LIBRARIES.items()}
    figures = []
    for (scheme, library, operation), host_us in _run_measurer("time").items():
        with_it, without = peaks[scheme, library, operation]
        variant = variants.get(library)
        figures.append(Measurement(scheme, variant, operation, with_it - without, float(host_us)))
    valgrind = processes.output(["valgrind", "--version"]).strip()
    return Measured(f"{platform.machine()}, {valgrind}", figures)


def _run_measurer(what: str, *before: str) -> dict[tuple[str, str, str], str]:
    command: list[str | Path] = [
        *before,
        paths.MEASURE_MLDSA,
        what,
        *paths.MLDSA_LIBRARIES.values(),
    ]
    rows = map(str.split, processes.output(command).splitlines())
    return {(scheme, library, op): figure for scheme, library, op, figure in rows}


def _peak_bytes(output: Path) -> int:
    """The heap's own overhead is left out, as it depends on the allocator."""
    snapshots = re.findall(r"mem_heap_B=(\d+)\n.*\nmem_stacks_B=(\d+)", output.read_text())
    return max(int(heap) + int(stack) for heap, stack in snapshots)


@dataclass(frozen=True)
class Peak:
    variant: str
    operation: str
    massif_kib: float
    paper_kib: float | None
    host_ms: float


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: float
    here: float
    holds: bool


def peaks(measured: Measured) -> list[Peak]:
    paper = store.figures("rampazzo-hybrid-mldsa")
    return [
        Peak(name, op, one.peak_bytes / 1024, paper.get(name, {}).get(op), one.host_us / 1000)
        for name, scheme in _VARIANTS.items()
        for op in _OPERATIONS
        for one in [measured.of(*scheme, op)]
    ]


def claims(rows: list[Peak]) -> Iterator[Claim]:
    by_key = {(row.variant, row.operation): row for row in rows}

    def more_kib(larger: str, smaller: str, op: str) -> tuple[float, float]:
        a, b = by_key[larger, op], by_key[smaller, op]
        return (a.paper_kib or 0) - (b.paper_kib or 0), a.massif_kib - b.massif_kib

    for op in _OPERATIONS:
        paper, here = more_kib("ML-DSA", "ML-DSA_opt", op)
        yield Claim(f"KiB that _opt saves in {op}", paper, here, abs(here - paper) <= paper / 5)
    pairs = [
        more_kib(f"H-{one}", one, op) for one in ("ML-DSA", "ML-DSA_opt") for op in _OPERATIONS
    ]
    paper, here = map(max, zip(*pairs, strict=True))
    yield Claim("KiB that a hybrid adds, at most", paper, here, here <= 2 * paper)
    here = 100 * (by_key["ML-DSA_opt", "sign"].host_ms / by_key["ML-DSA", "sign"].host_ms - 1)
    yield Claim("% by which _opt signs slower", _SLOWER_PERCENT, here, here <= 2 * _SLOWER_PERCENT)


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
    paper = store.figures("rampazzo-hybrid-mldsa")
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

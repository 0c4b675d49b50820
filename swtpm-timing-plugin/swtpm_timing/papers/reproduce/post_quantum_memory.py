"""Our ML-DSA under massif, beside table 2 of Rampazzo et al. and the claims that they draw."""

from collections.abc import Iterator
from dataclasses import dataclass

from swtpm_timing._support import measurements
from swtpm_timing.measuring.memory import Measured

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
    paper = measurements.figures("rampazzo-hybrid-mldsa")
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

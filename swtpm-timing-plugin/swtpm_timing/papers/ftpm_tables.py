"""Raj et al., "fTPM: A Software-only Implementation of a TPM Chip", USENIX Security 2016."""

import statistics
from dataclasses import dataclass, replace

import numpy as np

from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import Cost, spreads, store

KEYS = 1000
_LEAST_ROWS = 10  # with fewer, a profile is a copy of its sibling's

# The paper's figures 9 to 15. Its text gives only the least and the greatest of their ratios.
_OPERATIONS = {
    "seal": (Test("TPM2_Create", "key=HMAC-SHA256"), 15.12),
    "unseal": (Test("TPM2_Unseal", "bytes=32"), None),
    "sign": (Test("TPM2_Sign", "key=RSA-2048;scheme=RSASSA;bytes=32"), None),
    "verify": (Test("TPM2_VerifySignature", "key=RSA-2048;scheme=RSASSA;bytes=32"), None),
    "encrypt": (Test("TPM2_RSA_Encrypt", "key=RSA-2048;scheme=OAEP;bytes=64"), None),
    "decrypt": (Test("TPM2_RSA_Decrypt", "key=RSA-2048;scheme=OAEP;bytes=64"), 2.4),
    "load": (Test("TPM2_Load", "key=RSA-2048"), None),
}

# Each prime's median and worst number of candidates, over 1,000 keys.
_CANDIDATES = {"p": (232, 3145), "q": (247, 2471)}
_MEAN_CANDIDATES = 200


@dataclass(frozen=True)
class Ratio:
    """How many times as long discrete chips take for an operation as firmware TPMs do.

    `basis` is that of most of the charges.
    """

    operation: str
    paper_fastest_to_slowest: float | None
    fastest_to_slowest: float
    median_to_median: float
    fastest_to_fastest: float
    median_discrete_ms: float
    median_firmware_ms: float
    basis: str


@dataclass(frozen=True)
class Candidates:
    """How many numbers are tried for one of a key's two primes."""

    prime: str
    paper_median: int
    median: int
    paper_mean: int
    mean: int
    paper_worst: int
    worst: int


def ratios() -> list[Ratio]:
    """Compare TPMScan's chips. The paper sets its fastest discrete one against its slowest fTPM."""
    library = Library.shipped()
    pricers = [
        (chip.kind, compiler.pricer(chip.shipped(), Options(variance="mean")))
        for chip in library.chips.values()
        if chip.source == "tpmscan" and len(chip.rows) >= _LEAST_ROWS
    ]
    found = []
    for operation, (test, paper) in _OPERATIONS.items():
        charges = [(kind, pricer.charge(library.work[test])) for kind, pricer in pricers]
        discrete = [charge.time_ms for kind, charge in charges if kind == "discrete"]
        firmware = [charge.time_ms for kind, charge in charges if kind == "firmware"]
        medians = statistics.median(discrete), statistics.median(firmware)
        found.append(
            Ratio(
                operation,
                paper,
                min(discrete) / max(firmware),
                medians[0] / medians[1],
                min(discrete) / min(firmware),
                *medians,
                statistics.mode(charge.basis for _, charge in charges),
            )
        )
    return found


def candidates(seed: int = 0) -> list[Candidates]:
    """Count candidates with the plugin's own pricer, on a chip that takes 1 ms for each."""
    both = _key_times(seed, pool_primes=0)
    second = _key_times(seed, pool_primes=1)  # the first prime is then always ready
    counts = {"p": np.subtract(both, second), "q": np.array(second)}
    return [
        Candidates(
            prime,
            median,
            round(float(np.median(counts[prime]))),
            _MEAN_CANDIDATES,
            round(counts[prime].mean()),
            worst,
            round(counts[prime].max()),
        )
        for prime, (median, worst) in _CANDIDATES.items()
    ]


def _key_times(seed: int, pool_primes: int) -> list[float]:
    instant = profiles.load(store.SHIPPED / "instant.toml")
    key = Cost(
        2 * spreads.MEAN_CANDIDATES, "assumed", "", prime_search=True, pool_primes=pool_primes
    )
    counting = replace(instant, costs={**instant.costs, "rsa_keygen_2048": key})
    pricer = compiler.pricer(counting, Options(seed=seed))
    work = Work("TPM2_Create", 0, 0, {"rsa_keygen_2048": 1}, idle_ms=spreads.WORST_CANDIDATES)
    return [pricer.charge(work).time_ms for _ in range(KEYS)]

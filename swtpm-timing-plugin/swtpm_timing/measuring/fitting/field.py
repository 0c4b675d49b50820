"""Published times of what real software does, and what they say of the work that nobody timed."""

import statistics
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import Profile

FACTORS_FILE = "field-factors.json"
ANY_VENDOR = "*"
SWAP = (Test.named("ContextLoad key=ECC-NIST_P256"), Test.named("ContextSave key=ECC-NIST_P256"))
UNSEAL = Test.named("Unseal bytes=32")
PRIMARY = Test.named("CreatePrimary key=RSA-2048")

# A time says something of one kind of work only if most of its charge is for that.
_LEAST_SHARE = 0.6
# What an HMAC session adds to a command, as the meter sees it under tpm2-tools.
_SESSION_BYTES, _SESSION_OPS = 64, {"hmac": 2, "sha256_block": 12}


@dataclass(frozen=True)
class Factors:
    """By vendor: how many times longer than its ops' costs each kind of work takes.

    `pooled_primary` is for a chip whose only RSA keys may have come from a pool of primes.
    """

    swap: dict[str, float] = field(default_factory=dict)
    unseal: dict[str, float] = field(default_factory=dict)
    pooled_primary: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Factors":
        return msgspec.json.decode((folder / FACTORS_FILE).read_bytes(), type=cls)


class Time(msgspec.Struct, frozen=True):
    report: str
    profile: str
    what: str
    ms: float
    steps: list[str] = []
    swaps: int = 0
    chip_only: bool = False

    def works(self, known: Mapping[Test, Work]) -> Iterator[Work]:
        for step in self.steps:
            count, _, name = step.rpartition(" x ")
            work = known[Test.named(name.removesuffix(" +hmac"))]
            yield from [with_session(work) if name.endswith("+hmac") else work] * int(count or 1)
        yield from [known[test] for test in SWAP] * self.swaps


class _Pool(msgspec.Struct, frozen=True):
    profile: str
    wolftpm_ms: float


class Field(msgspec.Struct, frozen=True):
    reports: dict[str, str]
    times: list[Time]
    pools: list[_Pool]

    @classmethod
    def read(cls, folder: Path) -> "Field":
        return msgspec.convert(tomllib.loads((folder / "field.toml").read_text("utf-8")), cls)

    def without(self, report: str) -> "Field":
        return msgspec.structs.replace(self, times=[t for t in self.times if t.report != report])

    def factors(
        self, fitted: Callable[[str], Profile], pooled: Iterable[str], known: Mapping[Test, Work]
    ) -> Factors:
        """`fitted` gives a chip's profile before any factor. Those `pooled` rest on wolfTPM."""

        def found(times: Iterable[Time], tests: Sequence[Test]) -> Iterator[tuple[str, str, float]]:
            commands = {test.command for test in tests}
            for time in times:
                chip = fitted(time.profile)
                pricer = compiler.pricer(chip, Options(variance="mean"))
                parts = [
                    (w.command in commands, pricer.charge(w).time_ms) for w in time.works(known)
                ]
                own, whole = sum(ms for is_own, ms in parts if is_own), sum(ms for _, ms in parts)
                if own >= _LEAST_SHARE * whole:
                    yield chip.vendor or "", time.report, (time.ms - whole + own) / own

        pools = [
            (chip.vendor or "", chip.name, chip.costs["rsa_keygen_2048"].time_ms / pool.wolftpm_ms)
            for pool in self.pools
            for chip in [fitted(pool.profile)]
        ]
        on_pooled = [time for time in self.times if time.profile in set(pooled)]
        unseal = _by_vendor(found(self.times, [UNSEAL]))
        unseal.pop(ANY_VENDOR, None)  # Only one vendor's was seen alone, and no other's needs it.
        return Factors(
            swap=_by_vendor(found(self.times, SWAP)),
            unseal=unseal,
            pooled_primary=_by_vendor([*pools, *found(on_pooled, [PRIMARY])]),
        )


def with_session(work: Work) -> Work:
    ops = {**work.ops, **{op: work.ops.get(op, 0) + more for op, more in _SESSION_OPS.items()}}
    in_bytes, out_bytes = work.in_bytes + _SESSION_BYTES, work.out_bytes + _SESSION_BYTES
    return replace(work, ops=ops, in_bytes=in_bytes, out_bytes=out_bytes)


def _by_vendor(ratios: Iterable[tuple[str, str, float]]) -> dict[str, float]:
    """Each report counts once for its vendor, and each vendor once for all others."""
    grouped: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for vendor, report, ratio in ratios:
        grouped[vendor][report].append(ratio)
    mean = statistics.geometric_mean
    means = {vendor: mean(map(mean, reports.values())) for vendor, reports in grouped.items()}
    means |= {ANY_VENDOR: mean(means.values())} if means else {}
    return {vendor: round(factor, 2) for vendor, factor in sorted(means.items())}

"""Corrects a fitted profile's untimed commands by published times of real software."""

import itertools
import statistics
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from swtpm_timing.launch import compiler
from swtpm_timing.measuring.fitting import rounded
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.pricing import BASES, Charge, Work
from swtpm_timing.profiles import CommandTime, Cost, Profile, gaps, store

FACTORS_FILE = "field-factors.json"
ANY_VENDOR = "*"
SWAP = (Test.named("ContextLoad key=ECC-NIST_P256"), Test.named("ContextSave key=ECC-NIST_P256"))
UNSEAL = Test.named("Unseal bytes=32")
PRIMARY = Test.named("CreatePrimary key=RSA-2048")

# A time says something of one kind of work only if most of its charge is for that.
_LEAST_SHARE = 0.6
# What an HMAC session adds to a command, as the meter sees it under tpm2-tools.
_SESSION_BYTES, _SESSION_OPS = 64, {"hmac": 2, "sha256_block": 12}


_CURVES = ("ECC-NIST_P224", "ECC-NIST_P256", "ECC-NIST_P384")
_SIZES = ("RSA-1024", "RSA-2048", "RSA-3072")
_SIGNING = {"ECC-NIST_P256": "ECDSA", "RSA-2048": "RSASSA"}
_CHAINS = (
    ["Create key=HMAC-SHA256", *(f"Create key={key}" for key in _CURVES)],
    [f"Create key={key}" for key in _SIZES],
    *([f"CreatePrimary key={key}" for key in keys[1:]] for keys in (_CURVES, _SIZES)),
    *(
        [f"{command} key={key};scheme={scheme};bytes=32" for key in keys]
        for command in ("Sign", "VerifySignature")
        for keys, scheme in ((_CURVES, "ECDSA"), (_SIZES, "RSASSA"), (_SIZES, "RSAPSS"))
    ),
    *(
        [f"{command} key={key};scheme={scheme};bytes=64" for key in _SIZES]
        for command in ("RSA_Encrypt", "RSA_Decrypt")
        for scheme in ("NULL", "OAEP", "RSAES")
    ),
    *([f"{command} key={key}" for key in _CURVES] for command in ("ECDH_ZGen", "ECDH_KeyGen")),
    *([f"ECDH_ZGen key={key}", f"ECDH_KeyGen key={key}"] for key in _CURVES),
    *(
        [f"Sign key={key};scheme={scheme};bytes=32", f"{command} key={key};scheme={scheme}{more}"]
        for key, scheme in _SIGNING.items()
        for command, more in (("Quote", ";pcrs=8"), ("Certify", ""))
    ),
)
ORDERINGS = [
    pair for chain in _CHAINS for pair in itertools.combinations(map(Test.named, chain), 2)
]
"""The first test of each pair does part of the second's work, or has a smaller key."""

OUT_OF_ORDER = "as measured, though that is quicker than"

_NO_SLOWER = "no slower than"
_ROUNDING = 1e-4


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


class Refiner:
    """Each method changes `profile`, and never a time that was measured."""

    def __init__(self, profile: Profile, known: Mapping[Test, Work]) -> None:
        self._known = known
        self._take(profile)

    def apply_field_factors(self, factors: Factors, *, is_pooled: bool) -> None:
        def of_vendor(by_vendor: Mapping[str, float]) -> tuple[float | None, str]:
            is_own = self.profile.vendor in by_vendor
            factor = by_vendor.get(self.profile.vendor or "" if is_own else ANY_VENDOR)
            whose = "this vendor's chips" if is_own else "other vendors' chips"
            return factor, f"not timed: {factor} times its work, as reported of {whose}"

        for tests, by_vendor in ((SWAP, factors.swap), ([UNSEAL], factors.unseal)):
            factor, source = of_vendor(by_vendor)
            for test in tests:
                if factor and self._charge(test).basis != "measured":
                    work = self._known[test]
                    usual = with_session(work) if test == UNSEAL else work
                    own_ms = max(0, self._pricer.charge(usual).time_ms - self.profile.inflated_ms)
                    time_ms = self._charge(test).time_ms + (factor - 1) * own_ms
                    self._state(test, time_ms, "assumed", source)
        factor, _ = of_vendor(factors.pooled_primary)
        if is_pooled and factor:
            source = f"{factor} times an ordinary key, whose primes may have come from a pool"
            key = gaps.filled(self.profile.costs)["rsa_keygen_2048"]
            self._set_cost("rsa_derive_2048", key.scaled(factor, "assumed", source))

    def cap_assumed(self) -> None:
        """A time that another firmware of this chip really took is left as it is."""
        windows = store.figures("windows-limits")
        for name, limit_ms in windows["limits_ms"].items():
            test = Test.named(name)
            charge, stated = self._charge(test), self._stated(test)
            is_borrowed = stated and stated.cost.source.startswith("timed on")
            if charge.basis == "assumed" and charge.time_ms > limit_ms and not is_borrowed:
                self._state(test, limit_ms, "assumed", f"the most allowed by {windows['source']}")

    def keep_in_order(self) -> None:
        for _ in ORDERINGS:  # A change may put its neighbours out of order.
            before = self.profile
            for lesser, greater in ORDERINGS:
                if lesser in self._known and greater in self._known:
                    self._order(lesser, greater)
            if self.profile is before:
                return

    def _order(self, lesser: Test, greater: Test) -> None:
        low, high = self._charge(lesser), self._charge(greater)
        if low.time_ms <= high.time_ms * (1 + _ROUNDING) or self._draws_on_pool(greater):
            return
        basis = max("derived", low.basis, high.basis, key=BASES.index)
        stated = self._stated(greater)
        if not self._is_fixed(greater):
            self._state(greater, low.time_ms, basis, f"no quicker than {lesser}")
        elif not self._is_fixed(lesser):
            self._state(lesser, high.time_ms, basis, f"{_NO_SLOWER} {greater}")
        elif stated and low.basis == high.basis == "measured":
            if f"{OUT_OF_ORDER} {lesser}" in stated.cost.source:
                return
            cost = replace(stated.cost, source=f"{stated.cost.source}; {OUT_OF_ORDER} {lesser}")
            self._put(replace(stated, cost=cost))

    def _draws_on_pool(self, test: Test) -> bool:
        """Such a key needs no search for primes, so it may be quicker than a smaller one."""
        costs = self.profile.costs
        return any(op in costs and costs[op].pool_primes for op in self._known[test].ops)

    def _is_fixed(self, test: Test) -> bool:
        stated = self._stated(test)
        is_lowered = bool(stated and stated.cost.source.startswith(_NO_SLOWER))
        return is_lowered or self._charge(test).basis == "measured"

    def _charge(self, test: Test) -> Charge:
        return self._pricer.charge(self._known[test])

    def _stated(self, test: Test) -> CommandTime | None:
        return self.profile.commands.get((test.command, self._known[test].variant))

    def _state(self, test: Test, time_ms: float, basis: str, source: str) -> None:
        work = replace(self._known[test], template=None)
        search = next((op for op in work.ops if op.startswith(("rsa_keygen", "rsa_derive"))), None)
        if search:  # The time of an RSA key is that of its op, which has the spread.
            cost = gaps.filled(self.profile.costs)[search]
            factor = 1 + (time_ms - self._charge(test).time_ms) / cost.time_ms
            self._set_cost(search, cost.scaled(factor, basis, source))
        else:
            self._put(CommandTime(work, Cost(rounded(time_ms), basis, source)))

    def _set_cost(self, op: str, cost: Cost) -> None:
        quantiles = {percent: rounded(ms) for percent, ms in cost.quantiles_ms.items()}
        cost = replace(cost, time_ms=rounded(cost.time_ms), quantiles_ms=quantiles)
        self._take(replace(self.profile, costs={**self.profile.costs, op: cost}))

    def _put(self, time: CommandTime) -> None:
        self._take(replace(self.profile, commands={**self.profile.commands, time.key: time}))

    def _take(self, profile: Profile) -> None:
        self.profile = profile
        self._pricer = compiler.pricer(profile, Options(variance="mean"))


def refined(
    profile: Profile,
    known: Mapping[Test, Work],
    factors: Factors,
    *,
    is_pooled: bool = False,
    is_for_pcs: bool = True,
) -> Profile:
    refiner = Refiner(profile, known)
    refiner.apply_field_factors(factors, is_pooled=is_pooled)
    if is_for_pcs and not profile.inflated_ms:
        refiner.cap_assumed()
    refiner.keep_in_order()
    return refiner.profile

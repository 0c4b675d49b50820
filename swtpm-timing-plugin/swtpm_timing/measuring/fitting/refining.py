"""Corrects the untimed commands of a fitted TPM 2.0 profile by what is known of all chips."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from swtpm_timing._support import measurements
from swtpm_timing.measuring.fitting import field
from swtpm_timing.measuring.fitting.field import ANY_VENDOR, Factors
from swtpm_timing.measuring.fitting.rounding import rounded
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.pricing import BASES, Charge, Work
from swtpm_timing.profiles import CommandTime, Cost, Profile, gaps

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

        for tests, by_vendor in ((field.SWAP, factors.swap), ([field.UNSEAL], factors.unseal)):
            factor, source = of_vendor(by_vendor)
            for test in tests:
                if factor and self._charge(test).basis != "measured":
                    work = self._known[test]
                    usual = field.with_session(work) if test == field.UNSEAL else work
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
        windows = measurements.figures("windows-limits")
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

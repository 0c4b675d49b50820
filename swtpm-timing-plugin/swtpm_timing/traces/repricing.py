"""Prices a recorded run again: as another chip would have charged it, or on every chip."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.pricing import BASES, Charge, Pricer, Sequenced, Work
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges
from swtpm_timing.traces.reader import Record, Trace, with_swaps
from swtpm_timing.traces.summary import Summary, add_up, summary_of
from swtpm_timing.traces.tally import Group, Tally

_COMMANDS_AT_ONCE = 20_000


CAVEAT = (
    "The ranking prices one run's commands on each chip, at the chip's mean times. It misses what"
    " the software would do differently there: time-outs, retries, races, and work that overlaps"
    " the TPM's. Run a chip in delay mode to see those. Where two ranges overlap, either chip"
    " may be the faster."
)


def reprice(records: Iterable[Record], profile: Profile, options: Options) -> Iterator[Record]:
    """Yield the records with new charges. What the clock showed stays as it was recorded."""
    pricer = compiler.pricer(profile, options)
    has_energy = profile.has_energy
    for record in with_swaps(records):
        charge = pricer.charge(record.work)
        if record.assumed_work:
            charge = replace(charge, basis="assumed", assumed_ms=charge.time_ms)
        yield msgspec.structs.replace(
            record,
            charged_ms=charge.time_ms,
            basis=charge.basis,
            assumed_ms=charge.assumed_ms,
            mean_ms=None if charge.mean_ms == charge.time_ms else charge.mean_ms,
            inflated_ms=charge.inflated_ms,
            changed=None,
            charged_mj=round(charge.energy_mj, 6) if has_energy else None,
        )


def repriced_header(trace: Trace, profile: Profile, options: Options) -> dict[str, Any]:
    return {key: value for key, value in trace.header.items() if key != "recorded"} | {
        "profile": profile.name,
        "digest": profiles.digest(profile),
        "options": options.pricing,
        "recorded_under": trace.header.get("recorded_under", trace.header["profile"]),
        "has_means": True,
    }


def repriced_totals(trace: Trace, chips: Sequence[Profile], options: Options) -> list[Summary]:
    """Return `summarize(reprice(...))` for each chip, from one reading of the trace."""
    pricers = [compiler.pricer(chip, options) for chip in chips]
    totals = [Summary() for _ in chips]
    records, tally = with_swaps(trace), Tally()
    while some := list(islice(records, _COMMANDS_AT_ONCE)):
        tally = Tally(is_exact=True, awaiting_resend=tally.awaiting_resend)
        order = list(tally.adding(some))
        del tally.events["changes"]
        places = {group: place for place, group in enumerate(tally.groups)}
        works = [group.work for group in places]
        run = Sequenced(works, [places[one] for one in order], [one.idle_ms for one in some])
        for at, (chip, pricer) in enumerate(zip(chips, pricers, strict=True)):
            charges = zip(places, pricer.charge_all(run), strict=True)
            groups = [_repriced(group, own, chip.has_energy) for group, own in charges]
            totals[at] = add_up([totals[at], summary_of(replace(tally, groups=groups))])
    return totals


def _repriced(group: Group, charges: Any, has_energy: bool) -> Group:
    """`charges` is the group's array from `Pricer.charge_all`."""
    is_assumed = group.first.assumed_work
    return replace(
        group,
        basis="assumed" if is_assumed else BASES[charges["basis"].max()],
        charged_ms=float(charges["ns"].sum(dtype=float)) / 1e6,
        expected_ms=float(charges["mean_ns"].sum(dtype=float)) / 1e6,
        assumed_ms=float(charges["ns" if is_assumed else "assumed_ns"].sum(dtype=float)) / 1e6,
        inflated_ms=float(charges["inflated_ns"][0]) * group.count / 1e6,
        max_ms=float(charges["ns"].max()) / 1e6,
        charged_mj=float(charges["mj"].round(6).sum()) if has_energy else None,
    )


def profile_of(trace: Trace, own: Iterable[Profile] = ()) -> Profile | None:
    """Return the profile that charged a trace: one of `own`, or the installed one of its name.

    The digest decides, since a name may stand for another file, or for other figures by now.
    """
    candidates = list(own)
    with contextlib.suppress(InputError):
        candidates.append(profiles.find(trace.header["profile"]))
    return next((one for one in candidates if profiles.digest(one) == trace.header["digest"]), None)


def with_means(trace: Trace, own: Iterable[Profile] = ()) -> Iterable[Record] | None:
    """Return the records, each with its mean charge; or None if that cannot be known.

    The oldest traces do not record it, so it is worked out from their profile.
    """
    if trace.has_means:
        return trace
    if not (profile := profile_of(trace, own)) or any(one.changed for one in trace):
        return None
    pricer = compiler.pricer(profile, replace(trace.options, variance="mean"))
    return (msgspec.structs.replace(one, mean_ms=pricer.charge(one.work).time_ms) for one in trace)


@dataclass(frozen=True)
class Rank:
    """`worst_ms` has every command at its worst. `assumed_ms` is a part of `mean_ms`.

    `longest_run_ms` is for time-outs: the top of the mean's range, plus what bad luck may add.
    """

    profile: str
    mean_ms: float
    worst_ms: float
    assumed_ms: float
    energy_mj: float | None
    worst_by_command_ms: dict[str, float] = field(default_factory=dict)  # of a single call
    charged_low_ms: float = 0.0
    charged_high_ms: float = 0.0
    longest_run_ms: float = 0.0


class PricedChip:
    """A profile at one scale, compiled once."""

    def __init__(self, profile: Profile, scale: float) -> None:
        self.profile = profile
        self._mean, self._worst = (
            compiler.compile_settings(profile, Settings(options=Options(scale=scale, variance=one)))
            for one in ("mean", "worst")
        )
        self._shared = cache(Pricer)

    def _pricer(self, compiled: str, works: Sequence[tuple[Work, float]]) -> Pricer:
        """Without draws, a pricer's only state is its pool of primes."""
        makes_keys = any(op.startswith("rsa_") for work, _ in works for op in work.ops)
        return (Pricer if makes_keys else self._shared)(compiled)

    def mean_ms(self, works: Iterable[tuple[Work, int]]) -> float:
        works = list(works)
        pricer = self._pricer(self._mean, works)
        return sum(pricer.charge(work).time_ms * count for work, count in works)

    def rank(self, works: Sequence[tuple[Work, float]]) -> Rank:
        at_mean, at_worst = self._pricer(self._mean, works), self._pricer(self._worst, works)
        mean_ms = worst_ms = assumed_ms = energy_mj = low_ms = high_ms = 0.0
        tails: dict[str, float] = {}
        luck_ms = []
        for work, count in works:
            mean, worst = at_mean.charge(work), at_worst.charge(work)
            mean_ms += mean.time_ms * count
            assumed_ms += mean.assumed_ms * count
            energy_mj += mean.energy_mj * count
            low, high = range_of(work, mean)
            low_ms, high_ms = low_ms + low * count, high_ms + high * count
            worst_ms += worst.time_ms * count
            # Each draw is independent, except that one template always gives the same primary key.
            luck_ms.append((worst.time_ms - mean.time_ms) * count ** (1 if work.template else 0.5))
            tails[work.command] = max(tails.get(work.command, 0.0), worst.time_ms)
        return Rank(
            self.profile.name,
            round(mean_ms, 6),
            round(worst_ms, 6),
            round(assumed_ms, 6),
            round(energy_mj, 6) if self.profile.has_energy else None,
            tails,
            round(low_ms, 6),
            round(high_ms, 6),
            round(high_ms + math.hypot(*luck_ms), 6),
        )


def range_of(work: Work, charge: Charge) -> tuple[float, float]:
    widths = ranges.shipped()[ranges.kind_of(work.command, work.ops)]
    return ranges.around(
        widths, charge.basis, charge.time_ms, charge.assumed_ms, charge.mean_ms, charge.inflated_ms
    )


def chips(
    tpm_versions: set[str], scale: float, named: Collection[str], own: Iterable[Profile]
) -> dict[str, PricedChip]:
    """Return the installed chips of these versions, and the profiles that a study has `named`."""
    installed = map(profiles.find, profiles.names())
    found = [one for one in installed if one.name in named or not (one.is_alias or one.what_if)]
    found = [one for one in (*found, *own) if one.has_times]
    twins = {one.labels["extends"] for one in found if one.is_alias} - {*named}
    return {
        one.name: PricedChip(one, scale)
        for one in found
        if one.tpm_version in {None, *tpm_versions} and one.name not in twins
    }


def rank(
    works: Sequence[tuple[Work, float]], tpm_version: str, among: Iterable[PricedChip]
) -> list[Rank]:
    """Return the chips of one version, from the fastest to the slowest."""
    ranks = [chip.rank(works) for chip in among if chip.profile.tpm_version in (None, tpm_version)]
    return sorted(ranks, key=lambda one: (one.mean_ms, one.profile))

"""Prices one run's work on every chip."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler, profile_cache
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.pricing import Charge, Pricer, Work
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges
from swtpm_timing.traces.savings import total_ms

CAVEAT = (
    "The ranking prices one run's commands on each chip, at the chip's mean times. It misses what"
    " the software would do differently there: time-outs, retries, races, and work that overlaps"
    " the TPM's. Run a chip in delay mode to see those. Chips whose ranges overlap cannot be"
    " told apart."
)

_NO_CHIP = "instant"


@dataclass(frozen=True)
class Rank:
    """`worst_ms` has every command at its worst. `assumed_ms` is a part of `mean_ms`."""

    profile: str
    mean_ms: float
    worst_ms: float
    assumed_ms: float
    energy_mj: float | None
    worst_by_command_ms: dict[str, float] = field(default_factory=dict)  # of a single call
    charged_low_ms: float = 0.0
    charged_high_ms: float = 0.0


class Chip:
    """A profile at one scale, compiled once."""

    def __init__(self, profile: Profile, scale: float) -> None:
        self.profile = profile
        self._mean, self._worst = (
            compiler.compile_settings(profile, Settings(options=Options(scale=scale, variance=one)))
            for one in ("mean", "worst")
        )

    def mean_ms(self, works: Iterable[tuple[Work, int]]) -> float:
        return total_ms(self._mean, works)

    def rank(self, works: Iterable[tuple[Work, int]]) -> Rank:
        at_mean, at_worst = Pricer(self._mean), Pricer(self._worst)
        mean_ms = worst_ms = assumed_ms = energy_mj = low_ms = high_ms = 0.0
        tails: dict[str, float] = {}
        for work, count in works:
            mean, worst = at_mean.charge(work), at_worst.charge(work)
            mean_ms += mean.time_ms * count
            assumed_ms += mean.assumed_ms * count
            energy_mj += mean.energy_mj * count
            low, high = range_of(work, mean)
            low_ms, high_ms = low_ms + low * count, high_ms + high * count
            worst_ms += worst.time_ms * count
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
        )


def range_of(work: Work, charge: Charge) -> tuple[float, float]:
    widths = ranges.shipped()[ranges.kind_of(work.command, work.ops)]
    return ranges.around(
        widths, charge.basis, charge.time_ms, charge.assumed_ms, charge.mean_ms, charge.inflated_ms
    )


def chips(tpm_versions: set[str], scale: float, own: Iterable[Profile] = ()) -> dict[str, Chip]:
    """Return every chip of these versions, by name: the installed ones, and a study's own."""
    found = [one for one in profile_cache.installed() if one.name != _NO_CHIP]
    found += own
    return {one.name: Chip(one, scale) for one in found if one.tpm_version in {None, *tpm_versions}}


def rank(works: list[tuple[Work, int]], tpm_version: str, among: Iterable[Chip]) -> list[Rank]:
    """Return the chips of one version, from the fastest to the slowest."""
    ranks = [chip.rank(works) for chip in among if chip.profile.tpm_version in (None, tpm_version)]
    return sorted(ranks, key=lambda one: (one.mean_ms, one.profile))

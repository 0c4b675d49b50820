"""The published times of real software beside ours, and the widths of our ranges."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from swtpm_timing.measuring.fitting.field import Time
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.options import Options
from swtpm_timing.papers.reproduce import chips
from swtpm_timing.papers.reproduce.chips import Prediction
from swtpm_timing.plugin import compiler
from swtpm_timing.pricing import BASES, Charge, Work
from swtpm_timing.profiles import spreads
from swtpm_timing.traces import ranges
from swtpm_timing.traces.ranges import Widths

MEDIAN_TARGET_PERCENT, INSIDE_TARGET_PERCENT, WIDTH_TARGET = 15, 80, 4

# A little more than 9 in 10, since these are the very errors that the widths are tried on.
_PERCENTS = (4, 96)
_LEAST_ERRORS = 30
_MAIN_SHARE = 0.6


@dataclass(frozen=True)
class Row:
    """`charged_ms` and its range are of a profile made without the row's report."""

    report: str
    profile: str
    what: str
    chip_only: bool
    published_ms: float
    charged_ms: float
    charged_low_ms: float
    charged_high_ms: float
    shipped_ms: float

    @property
    def is_inside(self) -> bool:
        return self.charged_low_ms <= self.published_ms <= self.charged_high_ms


@dataclass(frozen=True)
class Score:
    rows: int
    median_error_percent: float
    inside_percent: float
    median_width: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Score":
        return cls(
            len(rows),
            100 * statistics.median(abs(row.charged_ms / row.published_ms - 1) for row in rows),
            100 * statistics.fmean(row.is_inside for row in rows),
            statistics.median(row.charged_high_ms / row.charged_low_ms for row in rows),
        )


def held_out(library: Library) -> list[Prediction]:
    """TPMScan's runs: of a machine that was left out, and of a command that was."""
    checks = (chips.without_each_machine, chips.without_each_command)
    return [
        one for chip in chips.tpmscan_chips(library) for c in checks for one in c(library, chip)
    ]


def widths_of(predictions: Iterable[Prediction]) -> Widths:
    """A kind with few errors of its own takes those of all kinds.

    Nobody timed a swap. It is made of the ops that give any derived time, whatever its basis says.
    """
    ratios = _ratios(predictions)

    def ends(kind: str, basis: str) -> Sequence[float]:
        if kind == "rsa-primary":  # One chip derives the same primes every time.
            return _one_key()
        alike = "derived" if (kind, basis) == ("swap", "assumed") else basis
        return ratios[kind, basis] if ratios[kind, basis][_LEAST_ERRORS:] else ratios[None, alike]

    exact = {kind: dict.fromkeys(BASES, (1.0, 1.0)) for kind in ranges.KINDS}
    return _widened(exact, ends)


def widened(table: Widths, field_errors: Iterable[Prediction]) -> Widths:
    ratios = _ratios(field_errors)
    return _widened(table, lambda kind, basis: ratios[kind, basis] or [1.0])


def _ratios(predictions: Iterable[Prediction]) -> dict[tuple[str | None, str], list[float]]:
    ratios: dict[tuple[str | None, str], list[float]] = defaultdict(list)
    for one in predictions:
        for kind in (one.kind, None):
            ratios[kind, one.basis].append(one.real_ms / one.charged_ms)
    return ratios


def _widened(table: Widths, ratios_of: Callable[[str, str], Sequence[float]]) -> Widths:
    """No basis gets a narrower range than a better one."""
    wider: dict[str, dict[str, tuple[float, float]]] = {kind: {} for kind in table}
    for kind, by_basis in table.items():
        low = high = 1.0
        for basis, (old_low, old_high) in by_basis.items():
            least, most = np.percentile(ratios_of(kind, basis), _PERCENTS).tolist()
            low, high = min(low, old_low, least), max(high, old_high, most)
            wider[kind][basis] = round(low, 2), round(high, 2)
    return wider


def tables(library: Library) -> ranges.Tables:
    predictions = held_out(library)
    of_tpmscan = widths_of(predictions)
    widths = widened(of_tpmscan, _errors(_blind_charges(library)))
    ends = ((one.real_ms / one.charged_ms, *widths[one.kind][one.basis]) for one in predictions)
    inside = statistics.fmean(low <= ratio <= high for ratio, low, high in ends)
    return ranges.Tables(widths, of_tpmscan, round(100 * inside, 1))


def rows(library: Library, of_tpmscan: Widths) -> Iterator[Row]:
    """Neither a report's factors nor its errors go into its own rows."""
    blind = _blind_charges(library)
    for time, charges in blind:
        table = widened(of_tpmscan, _errors(one for one in blind if one[0].report != time.report))
        ends = [
            ranges.around(
                table[ranges.kind_of(work.command, work.ops)],
                *(charge.basis, charge.time_ms, charge.assumed_ms, charge.mean_ms),
            )
            for work, charge in charges
        ]
        yield Row(
            *(time.report, time.profile, time.what, time.chip_only, time.ms),
            sum(charge.time_ms for _, charge in charges),
            sum(low for low, _ in ends),
            sum(high for _, high in ends),
            sum(charge.time_ms for _, charge in _charges(library, time)),
        )


_Charges = list[tuple[Work, Charge]]


def _charges(library: Library, time: Time) -> _Charges:
    pricer = compiler.pricer(library.profile(library.chips[time.profile]), Options(variance="mean"))
    return [(work, pricer.charge(work)) for work in time.works(library.work)]


def _blind_charges(library: Library) -> list[tuple[Time, _Charges]]:
    without = {
        one: replace(library, field=library.field.without(one)) for one in library.field.reports
    }
    return [(time, _charges(without[time.report], time)) for time in library.field.times]


def _errors(blind: Iterable[tuple[Time, _Charges]]) -> Iterator[Prediction]:
    """A time counts for the kind and basis that most of its charge has, if it has a driver."""
    for time, charges in blind:
        parts: dict[tuple[str, str], float] = defaultdict(float)
        for work, charge in charges:
            parts[ranges.kind_of(work.command, work.ops), charge.basis] += charge.time_ms
        (kind, basis), most_ms = max(parts.items(), key=lambda part: part[1])
        if (
            basis != "measured"
            and not time.chip_only
            and most_ms >= _MAIN_SHARE * sum(parts.values())
        ):
            yield Prediction(time.profile, time.what, basis, time.ms, sum(parts.values()), kind)


def _one_key() -> list[float]:
    """Return evenly likely times of a search for two primes, as ratios to their mean."""
    probabilities, ratios = zip(*spreads.prime_search(), strict=True)
    prime = np.interp(np.linspace(0.0025, 0.9975, 200), probabilities, ratios)
    return list(np.add.outer(prime, prime).ravel() / 2)

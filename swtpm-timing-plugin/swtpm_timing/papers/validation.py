"""How near the profiles come to times that they were not fitted to: TPMScan's and the field's."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.fitting import fit
from swtpm_timing.measuring.fitting.field import Time
from swtpm_timing.measuring.fitting.library import Library, MeasuredChip, Row
from swtpm_timing.options import Options
from swtpm_timing.pricing import Charge, Work
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges
from swtpm_timing.traces.ranges import Widths

CHIP_MEDIAN_TARGET_PERCENT = 1.5
P90_TARGET_PERCENT = 6.0
SEVERAL_RUNS = 3
"""The targets are for firmware with this many runs. Of two, one merely repeats the other."""


MEDIAN_TARGET_PERCENT, INSIDE_TARGET_PERCENT, WIDTH_TARGET = 15, 80, 4

# A little more than 9 in 10, since these are the very errors that the widths are tried on.
_PERCENTS = (4, 96)
_MAIN_SHARE = 0.6


@dataclass(frozen=True)
class Prediction:
    """A test's mean time on one machine, and what a profile charges for it."""

    profile: str
    command: str
    basis: str
    real_ms: float
    charged_ms: float
    kind: str


@dataclass(frozen=True)
class Errors:
    """The sizes of some predictions' errors, in percent of the real times."""

    count: int
    median_percent: float
    p90_percent: float

    @classmethod
    def of(cls, predictions: Iterable[Prediction]) -> "Errors | None":
        errors = [100 * abs(each.charged_ms / each.real_ms - 1) for each in predictions]
        if not errors:
            return None
        median, p90 = np.percentile(errors, [50, 90])
        return cls(len(errors), float(median), float(p90))

    @property
    def meets_target(self) -> bool:
        return (
            self.median_percent <= CHIP_MEDIAN_TARGET_PERCENT
            and self.p90_percent <= P90_TARGET_PERCENT
        )


def tpmscan_chips(library: Library, names: Sequence[str] = ()) -> list[MeasuredChip]:
    """Return the chips of these names or aliases, or all. Only TPMScan's have enough rows."""
    chips = [chip for chip in library.chips.values() if chip.source == "tpmscan"]
    for name in names:
        if not any(name in (chip.name, *chip.aliases) for chip in chips):
            raise InputError(f"{name!r} is no profile made from TPMScan's figures")
    if not names:  # How well inflated times are predicted says nothing of a chip.
        return [chip for chip in chips if not chip.is_slow_run]
    return [chip for chip in chips if {chip.name, *chip.aliases} & set(names)]


def calibration(library: Library, chip: MeasuredChip) -> Iterator[Prediction]:
    """Set the shipped profile beside every run that it was fitted to."""
    return _predictions(library, chip.shipped(), chip.rows)


def without_each_machine(library: Library, chip: MeasuredChip) -> Iterator[Prediction]:
    """Make the profile without one run, which the source counts as one machine, and predict it."""
    return _without_each(library, chip, lambda row: row.run)


def without_each_computer(library: Library, chip: MeasuredChip) -> Iterator[Prediction]:
    """Leave out all runs on one model of computer: they share a bus, and may be one machine."""
    return _without_each(library, chip, lambda row: row.computer)


def _without_each(
    library: Library, chip: MeasuredChip, part_of: Callable[[Row], str]
) -> Iterator[Prediction]:
    """A test that only the part left out ran is not predicted: that is `without_each_command`."""
    for part in sorted(set(map(part_of, chip.rows))):
        if kept := [row for row in chip.rows if part_of(row) != part]:
            tests = {row.test for row in kept}
            left_out = [row for row in chip.rows if part_of(row) == part and row.test in tests]
            yield from _predictions(library, library.fitted(replace(chip, rows=kept)), left_out)


def without_each_command(library: Library, chip: MeasuredChip) -> Iterator[Prediction]:
    """Fit without any test of one command, and with no sibling's help, and predict those tests."""
    observations = library.observations(chip, chip.rows)
    for command in sorted({test.command for test in observations}):
        others = [each for test, each in observations.items() if test.command != command]
        try:
            profile = fit(others, chip.name)
        except InputError:  # a firmware with a handful of tests has none to spare
            continue
        left_out = [row for row in chip.rows if row.test.command == command]
        yield from _predictions(library, profile, left_out)


def _predictions(library: Library, profile: Profile, rows: Iterable[Row]) -> Iterator[Prediction]:
    pricer = compiler.pricer(profile, Options(variance="mean"))
    for row in rows:
        if row.test in library.work:
            charge = pricer.charge(library.work[row.test])
            kind = ranges.kind_of(row.test.command, library.work[row.test].ops)
            yield Prediction(
                profile.name, row.test.command, charge.basis, row.mean_ms, charge.time_ms, kind
            )


@dataclass(frozen=True)
class FieldTime:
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
    def of(cls, rows: Sequence[FieldTime]) -> "Score":
        return cls(
            len(rows),
            100 * statistics.median(abs(row.charged_ms / row.published_ms - 1) for row in rows),
            100 * statistics.fmean(row.is_inside for row in rows),
            statistics.median(row.charged_high_ms / row.charged_low_ms for row in rows),
        )


def widened(table: Widths, field_errors: Iterable[Prediction]) -> Widths:
    ratios = ratios_by_kind(field_errors)
    return covering(table, lambda kind, basis: ratios[kind, basis] or [1.0])


def ratios_by_kind(predictions: Iterable[Prediction]) -> dict[tuple[str | None, str], list[float]]:
    ratios: dict[tuple[str | None, str], list[float]] = defaultdict(list)
    for one in predictions:
        for kind in (one.kind, None):
            ratios[kind, one.basis].append(one.real_ms / one.charged_ms)
    return ratios


def covering(table: Widths, ratios_of: Callable[[str, str], Sequence[float]]) -> Widths:
    """No basis gets a narrower range than a better one."""
    wider: dict[str, dict[str, tuple[float, float]]] = {kind: {} for kind in table}
    for kind, by_basis in table.items():
        low = high = 1.0
        for basis, (old_low, old_high) in by_basis.items():
            least, most = np.percentile(ratios_of(kind, basis), _PERCENTS).tolist()
            low, high = min(low, old_low, least), max(high, old_high, most)
            wider[kind][basis] = round(low, 2), round(high, 2)
    return wider


def rows(library: Library, of_tpmscan: Widths) -> Iterator[FieldTime]:
    """Neither a report's factors nor its errors go into its own rows."""
    blind = blind_charges(library)
    for time, charges in blind:
        table = widened(
            of_tpmscan, field_misses(one for one in blind if one[0].report != time.report)
        )
        ends = [
            ranges.around(
                table[ranges.kind_of(work.command, work.ops)],
                *(charge.basis, charge.time_ms, charge.assumed_ms, charge.mean_ms),
            )
            for work, charge in charges
        ]
        yield FieldTime(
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


def blind_charges(library: Library) -> list[tuple[Time, _Charges]]:
    without = {
        one: replace(library, field=library.field.without(one)) for one in library.field.reports
    }
    return [(time, _charges(without[time.report], time)) for time in library.field.times]


def field_misses(blind: Iterable[tuple[Time, _Charges]]) -> Iterator[Prediction]:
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

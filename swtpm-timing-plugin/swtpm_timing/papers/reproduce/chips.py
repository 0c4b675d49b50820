"""How near the TPMScan profiles come to the times they were fitted to, and to others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from swtpm_timing.errors import InputError
from swtpm_timing.measuring.fitting import fit
from swtpm_timing.measuring.fitting.library import Chip, Library, Row
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges

MEDIAN_TARGET_PERCENT = 1.5
P90_TARGET_PERCENT = 6.0
SEVERAL_RUNS = 3
"""The targets are for firmware with this many runs. Of two, one merely repeats the other."""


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
            self.median_percent <= MEDIAN_TARGET_PERCENT and self.p90_percent <= P90_TARGET_PERCENT
        )


def tpmscan_chips(library: Library, names: Sequence[str] = ()) -> list[Chip]:
    """Return the chips of these names or aliases, or all. Only TPMScan's have enough rows."""
    chips = [chip for chip in library.chips.values() if chip.source == "tpmscan"]
    for name in names:
        if not any(name in (chip.name, *chip.aliases) for chip in chips):
            raise InputError(f"{name!r} is no profile made from TPMScan's figures")
    if not names:  # How well inflated times are predicted says nothing of a chip.
        return [chip for chip in chips if not chip.is_slow_run]
    return [chip for chip in chips if {chip.name, *chip.aliases} & set(names)]


def calibration(library: Library, chip: Chip) -> Iterator[Prediction]:
    """Set the shipped profile beside every run that it was fitted to."""
    return _predictions(library, chip.shipped(), chip.rows)


def without_each_machine(library: Library, chip: Chip) -> Iterator[Prediction]:
    """Make the profile without one run, which the source counts as one machine, and predict it."""
    return _without_each(library, chip, lambda row: row.run)


def without_each_computer(library: Library, chip: Chip) -> Iterator[Prediction]:
    """Leave out all runs on one model of computer: they share a bus, and may be one machine."""
    return _without_each(library, chip, lambda row: row.computer)


def _without_each(
    library: Library, chip: Chip, part_of: Callable[[Row], str]
) -> Iterator[Prediction]:
    """A test that only the part left out ran is not predicted: that is `without_each_command`."""
    for part in sorted(set(map(part_of, chip.rows))):
        if kept := [row for row in chip.rows if part_of(row) != part]:
            tests = {row.test for row in kept}
            left_out = [row for row in chip.rows if part_of(row) == part and row.test in tests]
            yield from _predictions(library, library.fitted(replace(chip, rows=kept)), left_out)


def without_each_command(library: Library, chip: Chip) -> Iterator[Prediction]:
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

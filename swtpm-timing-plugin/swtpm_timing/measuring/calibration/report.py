"""Fits the profile, and finds out how far it can be trusted for commands that were not timed."""

import datetime
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from swtpm_timing.errors import InputError
from swtpm_timing.measuring.calibration.measuring import Measurements
from swtpm_timing.measuring.calibration.observing import observation
from swtpm_timing.measuring.fitting import Observation, fit
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.pricing import Pricer
from swtpm_timing.profiles import Profile


@dataclass(frozen=True)
class Row:
    """`held_out_ms` is the charge under a profile fitted without any test of this command."""

    command: str
    parameters: str
    samples: int
    measured_ms: float
    standard_error_ms: float | None
    profile_ms: float
    basis: str
    held_out_ms: float | None
    held_out_error_percent: float | None


@dataclass(frozen=True)
class HeldOut:
    tests: int
    median_error_percent: float | None
    p90_error_percent: float | None


def profile_of(found: Measurements, name: str) -> Profile:
    chip = found.chip
    profile = fit(
        _observations(found).values(),
        name,
        vendor=chip.vendor or None,
        model=chip.model or None,
        firmware=chip.firmware or None,
        description=f"{chip}: {len(found.taken)} tests by `swtpm-timing calibrate`",
    )
    return replace(profile, persona=found.persona)


def rows(found: Measurements, profile: Profile) -> list[Row]:
    observations = _observations(found)
    pricer = _pricer(profile)
    without = {
        command: _pricer_of(o for test, o in observations.items() if test.command != command)
        for command in {test.command for test in observations}
    }
    result = []
    for test, measurement in found.taken.items():
        charge, blind = pricer.charge(measurement.work), without[test.command]
        held_out_ms = blind.charge(measurement.work).time_ms if blind else None
        result.append(
            Row(
                test.command,
                test.parameters,
                len(measurement.samples_ms),
                measurement.mean_ms,
                measurement.standard_error_ms,
                charge.time_ms,
                charge.basis,
                held_out_ms,
                None if held_out_ms is None else 100 * (held_out_ms / measurement.mean_ms - 1),
            )
        )
    return result


def held_out(all_rows: Iterable[Row]) -> HeldOut:
    signed = (row.held_out_error_percent for row in all_rows)
    errors = [abs(error) for error in signed if error is not None]
    median, p90 = np.percentile(errors, [50, 90]).tolist() if errors else (None, None)
    return HeldOut(len(errors), median, p90)


def _observations(found: Measurements) -> Mapping[Test, Observation]:
    source = f"`swtpm-timing calibrate` on {found.chip}, {datetime.date.today()}"
    if found.resource_manager:
        source += ", less the time of its resource manager"
    return {
        test: observation(m.work, m.samples_ms, source, "derived" if m.estimated else "measured")
        for test, m in found.taken.items()
    }


def _pricer(profile: Profile) -> Pricer:
    return compiler.pricer(profile, Options(variance="mean"))


def _pricer_of(observations: Iterable[Observation]) -> Pricer | None:
    try:
        return _pricer(fit(observations, "held-out"))
    except InputError:  # no profile can do without this command
        return None

"""Fits the profile, and finds out how far it can be trusted for commands that were not timed."""

import datetime
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.machine.resource_manager import Descriptor, ResourceManager
from swtpm_timing.measuring.calibration.guards import Guard20
from swtpm_timing.measuring.calibration.sampling import Measurements
from swtpm_timing.measuring.fitting import Observation, fit
from swtpm_timing.measuring.fitting.observations import observation
from swtpm_timing.measuring.inference import Observer
from swtpm_timing.measuring.recording import Observed
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.pricing import Pricer
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm.connection import Connection, Relay
from swtpm_timing.tpm.tpm2 import Code, Tpm2, ordinary, sealed_data, signing_scheme, sized, storage
from swtpm_timing.traces.reader import Record, with_swaps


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


@dataclass(frozen=True)
class Trial:
    """A workload that was not fitted to: its real time, and the profile's."""

    real_ms: float
    profile_ms: float
    error_percent: float


class _Lent(Relay):
    def close(self) -> None:
        """The resource manager closes its bus after each command."""


def trial(connection: Connection, profile: Profile, *, is_managed: bool) -> Trial:
    """Make a primary key, seal, unseal and quote, through Linux's resource manager or else ours."""
    guard, observer, records = Guard20(connection), Observer(), list[Record]()
    manager = None if is_managed else ResourceManager(_Lent(guard), "2.0")

    def opened() -> Tpm2:
        device = Descriptor(manager, is_managed=True) if manager else guard
        return Tpm2(Observed(device, observer, records.append, is_managed=True))

    is_ecc = not profile.persona or profile.persona.has("curves", "p256")
    key, scheme = ("ECC-NIST_P256", "ECDSA") if is_ecc else ("RSA-2048", "RSASSA")
    try:
        parent = (tpm := opened()).create_primary(storage(key))
        sealed = tpm.load(parent, tpm.create(parent, sealed_data(), bytes(32)))
        tpm.call(Code.Unseal, authorized=[sealed])
        guard.remove_leftovers()
        signer = (tpm := opened()).create_primary(ordinary(key, scheme))
        tpm.call(
            Code.Quote, sized(bytes(20)) + signing_scheme(scheme) + bytes(4), authorized=[signer]
        )
    finally:
        guard.remove_leftovers()
    real_ms, pricer = sum(one.charged_ms for one in records), _pricer(profile)
    profile_ms = sum(pricer.charge(one.work).time_ms for one in with_swaps(records))
    return Trial(real_ms, profile_ms, 100 * (profile_ms / real_ms - 1))

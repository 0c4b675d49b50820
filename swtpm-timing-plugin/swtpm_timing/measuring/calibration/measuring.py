"""Runs the tests on a TPM and takes their times."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from swtpm_timing._support.messages import Progress
from swtpm_timing.measuring.calibration import access, interrupts
from swtpm_timing.measuring.calibration.guards import WRONG_SECRET, Guard20
from swtpm_timing.measuring.calibration.plan import Plan, makes_rsa_key, uses_nv
from swtpm_timing.measuring.calibration.swapping import CHANGES_HANDLES
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.pricing import Work
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.tpm import capabilities
from swtpm_timing.tpm.connection import Connection, TimedOutError
from swtpm_timing.tpm.identity import Chip
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.wire import TpmError

_FAILURE_MODE = (0x1C, 0x101)  # TPM_FAILEDSELFTEST, TPM_RC_FAILURE
_STRAY_SHARE = 0.05
_RETRY_PAUSE_MS = 20  # Linux sleeps so long before it sends a command again


@dataclass(frozen=True)
class Measurement:
    """It is `estimated` if a resource manager's share of its time could not be measured."""

    work: Work
    samples_ms: list[float]
    estimated: bool = False

    @property
    def mean_ms(self) -> float:
        return statistics.fmean(self.samples_ms)

    @property
    def standard_error_ms(self) -> float | None:
        count = len(self.samples_ms)
        return statistics.stdev(self.samples_ms) / math.sqrt(count) if count > 1 else None


@dataclass
class Measurements:
    chip: Chip
    taken: dict[Test, Measurement] = field(default_factory=dict)
    skipped: dict[Test, str] = field(default_factory=dict)
    resource_manager: bool = False
    persona: Persona | None = None


def measure(
    connection: Connection,
    chip: Chip,
    works: Mapping[Test, Work],
    plan: Plan,
    secrets: access.Secrets,
    progress: Progress,
) -> Measurements:
    """Time each test of `works`. However this ends, the TPM holds afterwards what it did before."""
    found = Measurements(chip)
    if chip.tpm_version == "2.0":
        found.persona = capabilities.persona(Tpm2(Guard20(connection)), f"asked of {chip}")
    opened = (
        access.to_tpm2(connection, nv=plan.nv)
        if chip.tpm_version == "2.0"
        else access.to_tpm12(connection, chip, secrets)
    )
    with interrupts.deferred(progress) as stop_if_asked, opened as tpm:
        found.resource_manager = bool(tpm.unswapped and tpm.unswapped.swaps)
        for number, (test, work) in enumerate(works.items(), 1):
            stop_if_asked()
            if found.resource_manager and test.code == Code.FlushContext:
                found.skipped[test] = "the resource manager hides it"
                continue
            progress(f"[{number}/{len(works)}] {test}")
            try:
                samples_ms = _samples(tpm, test, work, plan, stop_if_asked)
            except TpmError as error:
                if error.rc in (*_FAILURE_MODE, *WRONG_SECRET):
                    raise
                found.skipped[test] = f"the TPM answered {error.rc:#x}"
                tpm.tidy()
            except TimedOutError as error:
                found.skipped[test] = str(error)
                tpm.tidy()
            else:
                estimated = found.resource_manager and test.code in CHANGES_HANDLES
                found.taken[test] = Measurement(work, samples_ms, estimated)
    return found


def _samples(
    tpm: access.Access, test: Test, work: Work, plan: Plan, stop_if_asked: Callable[[], None]
) -> list[float]:
    effort, samples_ms = plan.effort(test), list[float]()
    if tpm.unswapped:
        tpm.unswapped.timed_code = test.code
    with tpm.prepare(test) as step:
        if not makes_rsa_key(test) and not uses_nv(test):
            step()  # a TPM tests an algorithm when it first uses it
        while not effort.is_done(samples_ms):
            stop_if_asked()
            tpm.recorder.latest.clear()
            step()
            timed = tpm.recorder.latest.get(test.code)
            # A step that is meant to fail swallows all its errors, even unexpected ones.
            if not timed or bool(timed.rc) != bool(work.rc) or timed.rc in WRONG_SECRET:
                raise TpmError(test.code, [*tpm.recorder.latest.values()][-1].rc)
            samples_ms.append(timed.time_ms)
    return samples_ms if makes_rsa_key(test) else without_outliers(without_retries(samples_ms))


def without_retries(samples_ms: list[float]) -> list[float]:
    """Drop the samples in which Linux sent the command twice, unseen: a gap sets them apart."""
    ordered = sorted(samples_ms)
    for usual_ms, next_ms in itertools.pairwise(ordered):
        gap_ms = next_ms - usual_ms
        if gap_ms > _RETRY_PAUSE_MS * 0.9 and gap_ms > 3 * (usual_ms - ordered[0]):
            kept = [sample for sample in samples_ms if sample <= usual_ms]
            if len(kept) >= max(2, len(samples_ms) / 3):
                return kept
    return samples_ms


def without_outliers(samples_ms: list[float]) -> list[float]:
    """Drop a few outliers, which are the host's pauses. If there are many, they are real."""
    if len(samples_ms) < 5:
        return samples_ms
    low, _, high = statistics.quantiles(samples_ms, method="inclusive")
    usual = [sample for sample in samples_ms if sample <= high + 3 * (high - low)]
    few = len(samples_ms) - len(usual) <= max(1, _STRAY_SHARE * len(samples_ms))
    return usual if few else samples_ms

"""Chooses the tests, runs them on a TPM, and takes their times."""

import itertools
import math
import signal
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType

from swtpm_timing._support.messages import Progress
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.calibration import access
from swtpm_timing.measuring.calibration.access import CHANGES_HANDLES
from swtpm_timing.measuring.calibration.guards import WRONG_SECRET, Guard20
from swtpm_timing.measuring.workloads import CATALOGUE, Test, metered
from swtpm_timing.measuring.workloads.tpm12_steps import CATALOGUE_12, OWNERS_TESTS
from swtpm_timing.pricing import Work
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.tpm import capabilities
from swtpm_timing.tpm.capabilities import Chip
from swtpm_timing.tpm.connection import Connection, DriverError, retried
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.wire import TpmError

MAX_NV_SAMPLES = 10

_COMMON = {
    "key": ("RSA-1024", "RSA-2048", "ECC-NIST_P256", "ECC-NIST_P384", "AES-128", "HMAC-SHA256"),
    "scheme": ("RSASSA", "RSAPSS", "OAEP", "RSAES", "NULL", "ECDSA", "ECDH"),
    "mode": ("CFB",),
}
_RARE_COMMANDS = ("TPM2_EC_Ephemeral", "TPM2_ZGen_2Phase")


_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


_FAILURE_MODE = (0x1C, 0x101)  # TPM_FAILEDSELFTEST, TPM_RC_FAILURE
_STRAY_SHARE = 0.05
_RETRY_PAUSE_MS = 20  # Linux sleeps so long before it sends a command again


@dataclass(frozen=True)
class Effort:
    """A test ends at `most` samples or, once it has `least`, when the TPM has spent `seconds`."""

    least: int
    most: int
    seconds: float = 0.0

    def is_done(self, samples_ms: list[float]) -> bool:
        enough = len(samples_ms) >= self.least and sum(samples_ms) >= 1000 * self.seconds
        return enough or len(samples_ms) >= self.most


def makes_rsa_key(test: Test) -> bool:
    return "_Create" in test.command and test.get("key").startswith("RSA")


def uses_nv(test: Test) -> bool:
    return test.command.startswith("TPM2_NV_")


@dataclass(frozen=True)
class Plan:
    """Counts that are None follow the TPM's speed."""

    samples: int | None = None
    key_samples: int | None = None
    everything: bool = False
    nv: bool = False
    as_owner: bool = False

    def tests(self, tpm_version: str) -> list[Test]:
        """The searches for primes come last: they are the slow part, and run back to back."""
        catalogue = CATALOGUE if tpm_version == "2.0" else CATALOGUE_12
        return sorted(filter(self._includes, catalogue), key=makes_rsa_key)

    def works(self, tpm_version: str) -> dict[Test, Work]:
        """Return the tests that a guest's TPM can do, each with the work that it does."""
        tests = self.tests(tpm_version)
        known = workloads.shipped_work() if tpm_version == "2.0" else metered(tests, tpm_version)
        return {test: known[test] for test in tests if test in known}

    def effort(self, test: Test) -> Effort:
        if makes_rsa_key(test):
            count = self.key_samples
            seconds = 15 if test.get("key") == "RSA-1024" else 60
            return Effort(count, count) if count else Effort(3, 100, seconds)
        if uses_nv(test):
            count = min(self.samples or MAX_NV_SAMPLES, MAX_NV_SAMPLES)
            return Effort(count, count)
        return Effort(self.samples, self.samples) if self.samples else Effort(8, 100, 1)

    def _includes(self, test: Test) -> bool:
        if uses_nv(test):
            return self.nv
        if test in OWNERS_TESTS:
            return self.as_owner
        if makes_rsa_key(test) and (self.key_samples == 0 or test.command == "TPM2_CreateLoaded"):
            return False  # CreateLoaded would repeat the search of Create
        common = all(test.get(name) in ("", *values) for name, values in _COMMON.items())
        return self.everything or (common and test.command not in _RARE_COMMANDS)


class _Stop(BaseException):
    pass


@contextmanager
def deferred_signals(progress: Progress) -> Iterator[Callable[[], None]]:
    """Yield a function that unwinds the block if a signal has come. The signal then takes effect.

    A second Ctrl-C is deferred too, so it cannot cut the clean-up short.
    """
    received: list[int] = []

    def note(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        with suppress(OSError, RuntimeError):  # the terminal is gone, or is being written to
            progress("Stopping: waiting for the TPM, then removing the keys (Ctrl-\\ leaves them)")

    def stop_if_asked() -> None:
        if received:
            raise _Stop

    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, note) for number in heeded}
    try:
        with suppress(_Stop):
            yield stop_if_asked
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt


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

    def opened() -> AbstractContextManager[access.Access]:
        if chip.tpm_version == "1.2":
            return access.to_tpm12(connection, chip, secrets)
        found.persona = capabilities.persona(Tpm2(Guard20(connection)), f"asked of {chip}")
        return access.to_tpm2(connection, nv=plan.nv)

    with deferred_signals(progress) as stop_if_asked, ExitStack() as stack:
        tpm = retried(lambda: stack.enter_context(opened()))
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
            except DriverError as error:
                found.skipped[test] = str(error)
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

    def take_the_rest() -> None:
        tpm.tidy()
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

    retried(take_the_rest)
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

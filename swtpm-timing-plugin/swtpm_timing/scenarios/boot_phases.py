"""Cuts a boot into phases, by the trace, the event log and the guest's clock.

Within a phase, it finds who sent each command: IMA, or one of systemd's units.
"""

import re
import time
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from swtpm_timing import traces
from swtpm_timing.guests.guest import Guest
from swtpm_timing.scenarios.boot_log import BootLog, Clock, Ready, read_clock, read_log
from swtpm_timing.tpm import event_log
from swtpm_timing.traces.reader import start_of_driver

WHOLE = "boot"
FIRMWARE, LOADER, KERNEL = "firmware", "boot loader", "kernel"
INITRD, USER_SPACE = "initrd", "user space"
AFTER = "after ready"
IMA = "IMA"
IMA_FOLDERS = "ima_measured_most"
CLOCK_ERROR = "clock_error_ms"

_BEFORE_KERNEL = f"{FIRMWARE} and {LOADER}"
_FROM_KERNEL = f"{KERNEL} and {USER_SPACE}"
_IMA_PCR = 10
_OF_TPM_1_2 = ("tcsd.service", "trousers.service")
# systemd's units that only measure, and all that they send beside their extends.
_MEASURES = re.compile(r"systemd-pcr(phase|machine|fs|extend)")
_QUESTIONS = (
    "TPM2_GetCapability",
    "TPM2_GetRandom",
    "TPM2_PCR_Read",
    "TPM2_TestParms",
    "TPM2_Startup",
)
_LOADER_EVENTS = (event_log.EV_EFI_BOOT_SERVICES_APPLICATION, event_log.EV_IPL)
_LOADER_PCR = 4
_EITHER = " or "


@dataclass(frozen=True)
class Boot:
    """A boot, with times on the host's clock. A guest without a login gives no log."""

    records: Sequence[traces.Record]
    start: float
    ready: float
    end: float
    clock: Clock | None = None
    log: BootLog = field(default_factory=BootLog)


@dataclass(frozen=True)
class Unit:
    """Some commands of a phase. If the guest cannot tell whose, `name` is None.

    Where several units may have sent them, `name` is "a.service or b.service".
    """

    name: str | None
    tpm: traces.Summary

    def may_be(self, unit: str) -> bool:
        return unit in (self.name or "").split(_EITHER)


@dataclass(frozen=True)
class Part:
    """`critical_ms` is the charged time that any machine waits for, since nothing else runs."""

    name: str
    start: float
    end: float
    seqs: range
    units: list[Unit]
    critical_ms: float | None


def of(boot: Boot) -> list[Part]:
    """Return phases that follow one another, and hold each command of the trace once."""
    starts = [*_starts(boot), (AFTER, boot.ready), ("", boot.end)]
    parts, first = [], 0
    for (name, start), (following, end) in pairwise(starts):
        stop = max(first, _count_before(boot, end)) if following else len(boot.records)
        own = boot.records[first:stop]
        has_jobs = name == USER_SPACE or (name == INITRD and _has_jobs_in_initrd(boot))
        has_ima = any(one.pcr == _IMA_PCR for one in own)
        shares = _by_sender(own, boot) if (has_jobs and boot.clock) or has_ima else []
        critical_ms: float | None = sum(record.charged_ms for record in own)
        if has_jobs or name in (WHOLE, _FROM_KERNEL, AFTER):
            critical_ms = None if name == AFTER else 0.0
        seqs = range(first + 1, stop + 1)
        parts.append(Part(name, start, end, seqs, shares, critical_ms and round(critical_ms, 6)))
        first = stop
    return parts


def checks(boot: Boot, parts: Sequence[Part]) -> dict[str, float | str]:
    """Return the metrics that show how accurate the phases are."""
    if not (boot.clock and boot.records):
        return {}
    error_s = boot.clock.error_s
    by_clock = [part.start for part in parts if part.name in (INITRD, USER_SPACE, AFTER)]
    in_doubt = (any(abs(one.time - at) < error_s for at in by_clock) for one in boot.records)

    def extends(*names: str) -> int:
        own = (boot.records[seq - 1] for part in parts if part.name in names for seq in part.seqs)
        return sum(one.is_extend for one in own)

    figures = {
        CLOCK_ERROR: round(error_s * 1000, 1),
        "commands_near_a_boundary": sum(in_doubt),
        "extends_before_the_kernel": extends(FIRMWARE, LOADER, _BEFORE_KERNEL),
        "event_log_extends": boot.log.events and len(boot.log.events),
        "extends_of_the_kernel": extends(KERNEL),
        "ima_log_entries": boot.log.ima_entries,
        IMA_FOLDERS: boot.log.ima_folders or None,
    }
    return {name: value for name, value in figures.items() if isinstance(value, int | float | str)}


def _starts(boot: Boot) -> list[tuple[str, float]]:
    if not boot.records:
        return [(WHOLE, boot.start)]
    if boot.clock:
        zero, log = boot.clock.zero, boot.log
        later = ((INITRD, log.initrd_s), (USER_SPACE, log.user_space_s))
        starts = [
            *_before_kernel(boot, zero),
            (KERNEL if log.user_space_s else _FROM_KERNEL, zero),
        ]
        starts += [(name, zero + at_s) for name, at_s in later if at_s and log.user_space_s]
    elif kernel := start_of_driver(boot.records):
        starts = [(_BEFORE_KERNEL, boot.start), (_FROM_KERNEL, kernel)]
    else:
        starts = [(WHOLE, boot.start)]
    ordered = starts[:1]
    for name, start in starts[1:]:
        if ordered[-1][1] <= start < boot.ready:
            ordered.append((name, start))
    return ordered


def _before_kernel(boot: Boot, zero: float) -> list[tuple[str, float]]:
    """The firmware ends by measuring the boot loader. Each event in its log has one extend."""
    extends = [one for one in boot.records[: _count_before(boot, zero)] if one.is_extend]
    events = boot.log.events
    if not events or len(events) != len(extends):
        return [(_BEFORE_KERNEL, boot.start)]
    for event, extend in zip(events, extends, strict=True):
        if event.pcr == _LOADER_PCR and event.kind in _LOADER_EVENTS:
            return [
                (FIRMWARE, boot.start),
                (LOADER, extend.time + extend.delivered_ms / 1000 + 1e-6),
            ]
    return [(FIRMWARE, boot.start)]


def _has_jobs_in_initrd(boot: Boot) -> bool:
    """An initrd without systemd is a script, which waits for each command."""
    return any(job.end_s < (boot.log.user_space_s or 0) for job in boot.log.jobs)


def _count_before(boot: Boot, time: float) -> int:
    return bisect_left(boot.records, time, key=lambda record: record.time)


def _by_sender(records: Sequence[traces.Record], boot: Boot) -> list[Unit]:
    """A command goes to IMA, or to the running services that use the TPM and can have sent it."""
    log, zero = boot.log, boot.clock.zero if boot.clock else 0.0
    users = [job for job in log.jobs if job.unit.endswith(".service") and job.unit in log.tpm_users]
    users = [job for job in users if job.unit not in _OF_TPM_1_2]
    groups: dict[str | None, list[traces.Record]] = {}
    for record in records:
        senders = {job.unit for job in users if job.start_s < record.time - zero < job.end_s}
        measuring = set(filter(_MEASURES.match, senders))
        if record.pcr == _IMA_PCR:
            senders = {IMA}
        elif record.is_extend:
            senders = measuring or senders
        elif record.command not in _QUESTIONS:
            senders -= measuring
        groups.setdefault(_EITHER.join(sorted(senders)) or None, []).append(record)
    return [Unit(name, traces.summarize(own)) for name, own in groups.items()]


def watch(guest: Guest, ready: Ready) -> Boot:
    """Power a guest on, and gather what can be known of its boot."""
    start = time.time()
    guest.start()
    ready_at = ready.await_on_console(guest)
    if ready_at and not guest.hardware.image.user:
        return Boot(_records(guest), start, ready_at, time.time())
    guest.log_in()
    guest.run("true")  # says why, if sudo refuses
    first = read_clock(guest)
    ready_s = 0.0 if ready_at else ready.await_in_guest(guest)
    log = read_log(guest) if guest.trace else BootLog()
    lined_up = Clock.of(first, read_clock(guest))
    end = time.time()
    ready_at = min(max(ready_at or lined_up.zero + ready_s, start), end)
    return Boot(_records(guest), start, ready_at, end, lined_up, log)


def _records(guest: Guest) -> list[traces.Record]:
    with warnings.catch_warnings(action="ignore"):  # A line may be half written.
        return list(traces.read(guest.trace)) if guest.trace else []

"""Cuts a boot into phases, by the trace, the event log and the guest's clock."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from swtpm_timing import traces
from swtpm_timing.scenarios.boot import units
from swtpm_timing.scenarios.boot.boot_log import BootLog
from swtpm_timing.scenarios.boot.clock import Clock
from swtpm_timing.scenarios.boot.units import Unit
from swtpm_timing.tpm import event_log

WHOLE = "boot"
FIRMWARE, LOADER, KERNEL = "firmware", "boot loader", "kernel"
INITRD, USER_SPACE = "initrd", "user space"
AFTER = "after ready"
CLOCK_ERROR = "clock_error_ms"

_BEFORE_KERNEL = f"{FIRMWARE} and {LOADER}"
_FROM_KERNEL = f"{KERNEL} and {USER_SPACE}"
_EXTENDS = ("TPM2_PCR_Extend", "TPM2_PCR_Event", "TPM2_EventSequenceComplete")
_LOADER_EVENTS = (event_log.EV_EFI_BOOT_SERVICES_APPLICATION, event_log.EV_IPL)
_LOADER_PCR = 4


@dataclass(frozen=True)
class Boot:
    """A boot, with times on the host's clock. A guest with no way in gives no log."""

    records: Sequence[traces.Record]
    start: float
    ready: float
    end: float
    clock: Clock | None = None
    log: BootLog = field(default_factory=BootLog)
    target: str | None = None


@dataclass(frozen=True)
class Part:
    """`critical_ms` is the charged time for which the boot is known to have waited."""

    name: str
    start: float
    end: float
    seqs: range
    units: list[Unit]
    critical_ms: float | None


def of(boot: Boot) -> list[Part]:
    """Return phases that follow one another, and hold each command of the trace once."""
    starts = [*_starts(boot), (AFTER, boot.ready), ("", boot.end)]
    critical = set()
    if boot.clock:
        critical = units.critical_jobs(boot.log, boot.ready - boot.clock.zero, boot.target)
    parts, first = [], 0
    for (name, start), (following, end) in pairwise(starts):
        stop = max(first, _count_before(boot, end)) if following else len(boot.records)
        own = boot.records[first:stop]
        shares = []
        critical_ms: float | None = sum(record.charged_ms for record in own)
        if name in (WHOLE, _FROM_KERNEL, AFTER):
            critical_ms = None
        elif boot.clock and (name == USER_SPACE or (name == INITRD and _has_jobs_in_initrd(boot))):
            shares = units.attribute(own, boot.clock.zero, boot.log, critical)
            critical_ms = sum(unit.tpm.charged_ms for unit in shares if unit.critical)
        seqs = range(first + 1, stop + 1)
        parts.append(Part(name, start, end, seqs, shares, critical_ms and round(critical_ms, 6)))
        first = stop
    return parts


def checks(boot: Boot, parts: Sequence[Part]) -> dict[str, float]:
    """Return the figures that say how far to trust the phases."""
    if not (boot.clock and boot.records):
        return {}
    error_s = boot.clock.error_s
    by_clock = [part.start for part in parts if part.name in (INITRD, USER_SPACE, AFTER)]
    in_doubt = (any(abs(one.time - at) < error_s for at in by_clock) for one in boot.records)

    def extends(*names: str) -> int:
        own = (boot.records[seq - 1] for part in parts if part.name in names for seq in part.seqs)
        return sum(map(_is_extend, own))

    figures = {
        CLOCK_ERROR: round(error_s * 1000, 1),
        "commands_near_a_boundary": sum(in_doubt),
        "extends_before_the_kernel": extends(FIRMWARE, LOADER, _BEFORE_KERNEL),
        "event_log_extends": boot.log.events and len(boot.log.events),
        "extends_of_the_kernel": extends(KERNEL),
        "ima_log_entries": boot.log.ima_entries,
    }
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}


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
    elif kernel := _start_of_driver(boot.records):
        starts = [(_BEFORE_KERNEL, boot.start), (_FROM_KERNEL, kernel)]
    else:
        starts = [(WHOLE, boot.start)]
    ordered = starts[:1]
    for name, start in starts[1:]:
        if ordered[-1][1] <= start < boot.ready:
            ordered.append((name, start))
    return ordered


def _before_kernel(boot: Boot, zero: float) -> list[tuple[str, float]]:
    """The firmware's last deed is to measure the boot loader. Events and extends go in step."""
    extends = [one for one in boot.records[: _count_before(boot, zero)] if _is_extend(one)]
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


def _start_of_driver(records: Sequence[traces.Record]) -> float | None:
    """After the firmware's extends, Linux probes the TPM and then asks it for a self-test."""
    has_extended = False
    for index, record in enumerate(records):
        has_extended |= _is_extend(record)
        if has_extended and record.command == "TPM2_SelfTest":
            return records[index - (records[index - 1].command == "TPM2_GetCapability")].time
    return None


def _has_jobs_in_initrd(boot: Boot) -> bool:
    """An initrd without systemd is a script, which waits for each command."""
    return any(job.end_s < (boot.log.user_space_s or 0) for job in boot.log.jobs)


def _count_before(boot: Boot, time: float) -> int:
    return bisect_left(boot.records, time, key=lambda record: record.time)


def _is_extend(record: traces.Record) -> bool:
    return record.command in _EXTENDS and record.rc == 0

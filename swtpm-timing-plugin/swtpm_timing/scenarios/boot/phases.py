"""Cuts a boot into phases, by the trace, the event log and the guest's clock."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from swtpm_timing import traces
from swtpm_timing.scenarios.boot import units
from swtpm_timing.scenarios.boot.clock import Clock
from swtpm_timing.scenarios.boot.units import Unit
from swtpm_timing.scenarios.boot.witness import Account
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
class Seen:
    """A boot, with times on the host's clock. A guest with no way in gives no account."""

    records: Sequence[traces.Record]
    start: float
    ready: float
    end: float
    clock: Clock | None = None
    account: Account = field(default_factory=Account)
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


def of(seen: Seen) -> list[Part]:
    """Return phases that follow one another, and hold each command of the trace once."""
    starts = [*_starts(seen), (AFTER, seen.ready), ("", seen.end)]
    critical = set()
    if seen.clock:
        critical = units.critical_jobs(seen.account, seen.ready - seen.clock.zero, seen.target)
    parts, first = [], 0
    for (name, start), (following, end) in pairwise(starts):
        stop = max(first, _count_before(seen, end)) if following else len(seen.records)
        own = seen.records[first:stop]
        shares = []
        critical_ms: float | None = sum(record.charged_ms for record in own)
        if name in (WHOLE, _FROM_KERNEL, AFTER):
            critical_ms = None
        elif seen.clock and (name == USER_SPACE or (name == INITRD and _has_jobs_in_initrd(seen))):
            shares = units.share_out(own, seen.clock.zero, seen.account, critical)
            critical_ms = sum(unit.tpm.charged_ms for unit in shares if unit.critical)
        seqs = range(first + 1, stop + 1)
        parts.append(Part(name, start, end, seqs, shares, critical_ms and round(critical_ms, 6)))
        first = stop
    return parts


def checks(seen: Seen, parts: Sequence[Part]) -> dict[str, float]:
    """Return the figures that say how far to trust the phases."""
    if not (seen.clock and seen.records):
        return {}
    error_s = seen.clock.error_s
    by_clock = [part.start for part in parts if part.name in (INITRD, USER_SPACE, AFTER)]
    in_doubt = (any(abs(one.time - at) < error_s for at in by_clock) for one in seen.records)

    def extends(*names: str) -> int:
        own = (seen.records[seq - 1] for part in parts if part.name in names for seq in part.seqs)
        return sum(map(_is_extend, own))

    figures = {
        CLOCK_ERROR: round(error_s * 1000, 1),
        "commands_near_a_boundary": sum(in_doubt),
        "extends_before_the_kernel": extends(FIRMWARE, LOADER, _BEFORE_KERNEL),
        "event_log_extends": seen.account.events and len(seen.account.events),
        "extends_of_the_kernel": extends(KERNEL),
        "ima_log_entries": seen.account.ima_entries,
    }
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}


def _starts(seen: Seen) -> list[tuple[str, float]]:
    if not seen.records:
        return [(WHOLE, seen.start)]
    if seen.clock:
        zero, account = seen.clock.zero, seen.account
        later = ((INITRD, account.initrd_s), (USER_SPACE, account.user_space_s))
        starts = [
            *_before_kernel(seen, zero),
            (KERNEL if account.user_space_s else _FROM_KERNEL, zero),
        ]
        starts += [(name, zero + at_s) for name, at_s in later if at_s and account.user_space_s]
    elif kernel := _start_of_driver(seen.records):
        starts = [(_BEFORE_KERNEL, seen.start), (_FROM_KERNEL, kernel)]
    else:
        starts = [(WHOLE, seen.start)]
    ordered = starts[:1]
    for name, start in starts[1:]:
        if ordered[-1][1] <= start < seen.ready:
            ordered.append((name, start))
    return ordered


def _before_kernel(seen: Seen, zero: float) -> list[tuple[str, float]]:
    """The firmware's last deed is to measure the boot loader. Events and extends go in step."""
    extends = [one for one in seen.records[: _count_before(seen, zero)] if _is_extend(one)]
    events = seen.account.events
    if not events or len(events) != len(extends):
        return [(_BEFORE_KERNEL, seen.start)]
    for event, extend in zip(events, extends, strict=True):
        if event.pcr == _LOADER_PCR and event.kind in _LOADER_EVENTS:
            return [
                (FIRMWARE, seen.start),
                (LOADER, extend.time + extend.delivered_ms / 1000 + 1e-6),
            ]
    return [(FIRMWARE, seen.start)]


def _start_of_driver(records: Sequence[traces.Record]) -> float | None:
    """After the firmware's extends, Linux probes the TPM and then asks it for a self-test."""
    has_extended = False
    for index, record in enumerate(records):
        has_extended |= _is_extend(record)
        if has_extended and record.command == "TPM2_SelfTest":
            return records[index - (records[index - 1].command == "TPM2_GetCapability")].time
    return None


def _has_jobs_in_initrd(seen: Seen) -> bool:
    """An initrd without systemd is a script, which waits for each command."""
    return any(job.end_s < (seen.account.user_space_s or 0) for job in seen.account.jobs)


def _count_before(seen: Seen, time: float) -> int:
    return bisect_left(seen.records, time, key=lambda record: record.time)


def _is_extend(record: traces.Record) -> bool:
    return record.command in _EXTENDS and record.rc == 0

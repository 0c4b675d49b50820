"""What a guest can tell of its boot. Times are seconds on its monotonic clock.

A guest may lack any of the tools, or lie, so every part is optional and of a bounded size.
"""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from swtpm_timing._support.messages import printable
from swtpm_timing.guests.guest import Guest
from swtpm_timing.tpm import event_log
from swtpm_timing.tpm.event_log import Event

_MAX_BYTES = 8 << 20
_MAX_JOBS = 2000
_MILESTONES = """
systemctl show -p InitRDTimestampMonotonic -p UserspaceTimestampMonotonic
dmesg | grep ' as init process'
echo "ima=$(cat /sys/kernel/security/ima/runtime_measurements_count)"
"""
_JOBS = (
    "journalctl --boot --output=json --no-pager _PID=1 JOB_TYPE=start JOB_TYPE=stop"
    " --output-fields=UNIT,JOB_ID,JOB_RESULT,_SOURCE_REALTIME_TIMESTAMP"
)
_STAMPS = [f"{one}TimestampMonotonic" for one in ("InactiveExit", "ActiveEnter", "InactiveEnter")]
_SHOW = f"systemctl show --all -p Id,After,{','.join(_STAMPS)}"
_TPM_WORDS = re.compile(
    "tpm[2_-]|/dev/tpm|pcr|cryptsetup@|clevis|CredentialEncrypted|systemd-creds|measured-uki"
)
_DOES_WORK = re.compile(r"^(?:Exec\w+|ConditionSecurity|\w+CredentialEncrypted)=.*", re.MULTILINE)


@dataclass(frozen=True)
class Job:
    """systemd starts or stops a unit. One that has nothing to run begins as it ends."""

    unit: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class BootLog:
    """`after` is the units' ordering, which is known only for user space."""

    events: list[Event] | None = None
    ima_entries: int | None = None
    initrd_s: float | None = None
    user_space_s: float | None = None
    jobs: list[Job] = field(default_factory=list)
    after: Mapping[str, set[str]] = field(default_factory=dict)
    tpm_users: set[str] = field(default_factory=set)


class _Entry(msgspec.Struct):
    UNIT: str
    JOB_ID: int
    monotonic_us: int = msgspec.field(name="__MONOTONIC_TIMESTAMP")
    received_us: int = msgspec.field(name="__REALTIME_TIMESTAMP")
    sent_us: int = msgspec.field(name="_SOURCE_REALTIME_TIMESTAMP")
    JOB_RESULT: str | None = None


def read(guest: Guest) -> BootLog:
    events = None
    with suppress(ValueError):
        events = event_log.extends("2.0", _output(guest, f"cat {event_log.PATH}"))
    milestones = _output(guest, _MILESTONES).decode(errors="replace")

    def number(pattern: str, unit: float) -> float | None:
        found = re.search(pattern, milestones)
        return (float(found[1]) * unit or None) if found else None

    init_s = number(r"\[ *(\d{1,9}\.\d+)\] Run /init ", 1)
    user_space_s = number(r"UserspaceTimestampMonotonic=(\d{1,15})", 1e-6)
    jobs = jobs_in(_output(guest, _JOBS))
    late = {job.unit for job in jobs if job.end_s >= (user_space_s or 0)}
    shown = _output(guest, f"{_SHOW} -- '*.service' {shlex.join(sorted(late))}")
    units = _properties(shown.decode(errors="replace"))
    jobs = _with_unlogged(jobs, units)
    services = shlex.join(
        {job.unit for job in jobs if job.unit in units and job.unit.endswith(".service")}
    )
    files = _output(guest, f"systemctl cat -- {services}") if services else b""
    return BootLog(
        events=events,
        ima_entries=round(number(r"ima=(\d{1,9})", 1) or 0) or None,
        initrd_s=number(r"InitRDTimestampMonotonic=(\d{1,15})", 1e-6) or init_s,
        user_space_s=user_space_s,
        jobs=jobs,
        after={name: _names(one.get("After", "")) for name, one in units.items()},
        tpm_users=tpm_users({job.unit for job in jobs}, files.decode(errors="replace")),
    )


def jobs_in(journal: bytes) -> list[Job]:
    """journald may get to a message seconds late, so its time is moved back to when it was sent."""
    starts: dict[tuple[str, int], float] = {}
    jobs = []
    for line in journal.splitlines():
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError):
            entry = msgspec.json.decode(line, type=_Entry, strict=False)
            time_s = (entry.monotonic_us - entry.received_us + entry.sent_us) / 1e6
            start_s = starts.setdefault((entry.UNIT, entry.JOB_ID), time_s)
            if entry.JOB_RESULT:
                jobs.append(Job(printable(entry.UNIT)[:255], start_s, time_s))
    return jobs[:_MAX_JOBS]


def tpm_users(units: set[str], files: str) -> set[str]:
    """Return the services whose name, or whose file as `systemctl cat` shows it, suggests a TPM."""
    named = set()
    for path, text in re.findall(
        r"^# (/\S+)\n(.*?)(?=^# /\S+$|\Z)", files, re.MULTILINE | re.DOTALL
    ):
        if any(map(_TPM_WORDS.search, _DOES_WORK.findall(text))):
            named |= {part.removesuffix(".d") for part in path.split("/")[-2:]}
    return {
        unit
        for unit in units
        if _TPM_WORDS.search(unit) or named & {unit, re.sub(r"@.*\.", "@.", unit)}
    }


def _properties(shown: str) -> dict[str, dict[str, str]]:
    blocks = (dict(re.findall(r"^(\w+)=(.*)", one, re.MULTILINE)) for one in shown.split("\n\n"))
    return {printable(one["Id"])[:255]: one for one in blocks if "Id" in one}


def _names(listed: str) -> set[str]:
    """systemctl quotes a name that has a backslash, and doubles that."""
    return {name.strip('"').replace("\\\\", "\\") for name in listed.split()}


def _with_unlogged(jobs: list[Job], units: Mapping[str, Mapping[str, str]]) -> list[Job]:
    """Until journald runs, systemd logs a job without its fields. A unit knows its last start."""
    for name, known in islice(units.items(), _MAX_JOBS):
        stamps = (known.get(key, "") for key in _STAMPS)
        start_s, *ends = (int(us) / 1e6 if re.fullmatch("[0-9]{1,15}", us) else 0 for us in stamps)
        end_s = min((one for one in ends if one > start_s), default=None)
        own = [job for job in jobs if job.unit == name and job.end_s > start_s]
        if start_s and end_s and not any(job.start_s < (start_s + end_s) / 2 for job in own):
            cut_short = [job for job in own[:1] if job.start_s == job.end_s]
            jobs = [*(job for job in jobs if job not in cut_short), Job(name, start_s, end_s)]
    return jobs


def _output(guest: Guest, command: str) -> bytes:
    bounded = f"{{ {command}\n}} 2>/dev/null | head -c {_MAX_BYTES}"
    return guest.ssh.run(bounded, b"", guest.timeout_s)

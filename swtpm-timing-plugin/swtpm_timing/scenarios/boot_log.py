"""Asks a guest about its boot: when it was ready, what happened when, and how its clock runs.

Times in a log are seconds on the guest's monotonic clock. A guest may lack any of the tools, or
lie, so every part is optional and of a bounded size.
"""

import os
import re
import select
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from swtpm_timing._support.messages import printable, tail
from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest
from swtpm_timing.guests.ssh import CommandFailed
from swtpm_timing.tpm import event_log
from swtpm_timing.tpm.event_log import Event

KINDS = ("target", "command", "console")

_AWAIT_TARGET = """
[ "$(systemctl show --value -p LoadState -- "$1")" = loaded ] || {
    echo "the guest has no unit $1" >&2
    exit 1
}
until systemctl is-active --quiet -- "$1"; do
    case $(systemctl is-system-running) in running | degraded | maintenance)
        systemctl is-active --quiet -- "$1" && break
        echo "the boot is over, and did not start $1" >&2
        exit 1
    esac
    sleep 2
done
systemctl show --value -p ActiveEnterTimestampMonotonic -- "$1"
"""
_AWAIT_COMMAND = """
until sh -c "$1" >/dev/null 2>&1; do sleep 0.2; done
read -r up _ </proc/uptime
echo "${up%.*}${up#*.}0000"
"""
_ROUNDS = 60
_TICK_S = 0.01  # /proc/uptime is cut to this
_TELL_THE_TIME = "while read -r _ && read -r up _ </proc/uptime; do echo $up; done"
_MAX_BYTES = 8 << 20
_MAX_JOBS = 2000
_MILESTONES = """
systemctl show -p InitRDTimestampMonotonic -p UserspaceTimestampMonotonic
dmesg | grep ' as init process'
"""
_IMA = "/sys/kernel/security/ima"
_IMA_FOLDERS = rf"""
sed -n 's|^[^/]* \(/.*\)/[^/]*$|\1|p' {_IMA}/ascii_runtime_measurements |
    cut -d / -f 1-4 | sort | uniq -c | sort -k 1,1nr -k 2 | head -n 3
"""
_JOBS = (
    "journalctl --boot --output=json --no-pager _PID=1 JOB_TYPE=start JOB_TYPE=stop"
    " --output-fields=UNIT,JOB_ID,JOB_RESULT,_SOURCE_REALTIME_TIMESTAMP"
)
_STAMPS = [f"{one}TimestampMonotonic" for one in ("InactiveExit", "ActiveEnter", "InactiveEnter")]
_SHOW = f"systemctl show --all -p Id,{','.join(_STAMPS)}"
_TPM_WORDS = re.compile(
    "tpm[2_-]|/dev/tpm|pcr|cryptsetup@|clevis|CredentialEncrypted|systemd-creds|measured-uki"
)
_DOES_WORK = re.compile(r"^(?:Exec\w+|ConditionSecurity|\w+CredentialEncrypted)=.*", re.MULTILINE)


@dataclass(frozen=True)
class Ready:
    """A systemd `target` is active, a `command` succeeds, or the `console` shows a text."""

    kind: str = "target"
    value: str = "default.target"

    def await_on_console(self, guest: Guest) -> float | None:
        """Return the host's time at which the console showed the text, if that is the sign."""
        if self.kind != "console":
            return None
        guest.wait_for_console(re.escape(self.value))
        return time.time()

    def await_in_guest(self, guest: Guest) -> float:
        """Return the guest's time at which it was ready."""
        script = _AWAIT_TARGET if self.kind == "target" else _AWAIT_COMMAND
        try:
            return int(guest.run(f"set -- {shlex.quote(self.value)}{script}")[:20]) / 1e6
        except CommandFailed as error:
            raise Error(f"the guest did not get ready:\n{tail(error.stderr)}") from None
        except (Error, ValueError):
            raise Error(f"the guest did not get ready by the {self.kind} {self.value}") from None

    def boot(self, guest: Guest) -> None:
        """Boot a guest without measuring anything."""
        guest.start()
        is_ready = self.await_on_console(guest)
        if guest.hardware.image.user:
            guest.wait_for_boot()
        if not is_ready and self.kind == "target":  # `prepare` may be what a command waits for
            self.await_in_guest(guest)


@dataclass(frozen=True)
class Reading:
    """At the host's `time`, the guest's clock said that it began from `earliest` to `latest`."""

    time: float
    earliest: float
    latest: float


@dataclass(frozen=True)
class Clock:
    """`zero` is the host's time at which the guest's clock began."""

    zero: float
    error_s: float

    @classmethod
    def of(cls, first: Reading, second: Reading) -> "Clock":
        """The error allows for the most drift that both readings permit, back to the beginning."""
        zero = (first.earliest + first.latest) / 2
        spread_s = max(second.latest - first.earliest, first.latest - second.earliest)
        drift = spread_s / (second.time - first.time)
        return cls(zero, abs(first.latest - first.earliest) / 2 + drift * (first.time - zero))


def read_clock(guest: Guest) -> Reading:
    """Each answer was given between the question and its arrival, which bounds the offset."""
    earliest, latest = [], []
    with guest.spawn(_TELL_THE_TIME) as process:
        assert process.stdin and process.stdout
        for _ in range(_ROUNDS):
            asked = time.time()
            try:
                os.write(process.stdin.fileno(), b"\n")
                is_there = select.select([process.stdout], [], [], guest.timeout_s)[0]
                answer = os.read(process.stdout.fileno(), 16) if is_there else b""
                uptime_s = int(answer.replace(b".", b"")) * _TICK_S
            except (OSError, ValueError):
                raise Error("the guest did not tell its time from /proc/uptime") from None
            earliest.append(asked - uptime_s - _TICK_S)
            latest.append(time.time() - uptime_s)
    return Reading(time.time(), max(earliest), min(latest))


@dataclass(frozen=True)
class Job:
    """systemd starts or stops a unit. One that has nothing to run begins as it ends."""

    unit: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class BootLog:
    events: list[Event] | None = None
    ima_entries: int | None = None
    initrd_s: float | None = None
    user_space_s: float | None = None
    jobs: list[Job] = field(default_factory=list)
    ima_folders: str = ""  # those with the most files in IMA's log
    tpm_users: set[str] = field(default_factory=set)


class _Entry(msgspec.Struct):
    UNIT: str
    JOB_ID: int
    monotonic_us: int = msgspec.field(name="__MONOTONIC_TIMESTAMP")
    received_us: int = msgspec.field(name="__REALTIME_TIMESTAMP")
    sent_us: int = msgspec.field(name="_SOURCE_REALTIME_TIMESTAMP")
    JOB_RESULT: str | None = None


def read_log(guest: Guest) -> BootLog:
    events = None
    with suppress(ValueError):
        events = event_log.extends(
            "2.0", _output(guest, f"cat {event_log.PATH}"), needs_digests=False
        )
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
    listed = _output(guest, _IMA_FOLDERS).decode(errors="replace")
    folders = re.findall(r"(\d{1,9}) (.{1,200})", listed)
    # Last, since IMA also measures the programs that are run here.
    entries = re.match(rb"\d{1,9}", _output(guest, f"cat {_IMA}/runtime_measurements_count"))
    return BootLog(
        events=events,
        ima_entries=(entries and int(entries[0])) or None,
        initrd_s=number(r"InitRDTimestampMonotonic=(\d{1,15})", 1e-6) or init_s,
        user_space_s=user_space_s,
        jobs=jobs,
        ima_folders=", ".join(f"{printable(name)} ({count})" for count, name in folders[:3]),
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

"""What a VM asks for, beside what its TPM is really doing: its totals and latest commands."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import libvirt

from swtpm_timing import profiles, traces
from swtpm_timing._support import formats
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.launch import compiler
from swtpm_timing.launch.settings import Settings
from swtpm_timing.virt import connection, metadata, namespaces
from swtpm_timing.virt.layout import REINSTALL, VmFiles

_FORMAT = 1


_RESTART = "shut the VM down and start it again"
_TRACE_ENDS = {
    "limit": "at its limit: raise trace_mib",
    "error": "because it could not be written: make room on its disk",
}
_KEYS = {"profile", "digest", "options", "faults"}
_CHANGE_S = 10  # how long `status` waits for a live change that is under way


@dataclass(frozen=True)
class Counters:
    """What a running plugin reports about itself.

    `lost` counts the lines that its trace lacks, and `faulted` the commands that had a fault.
    The settings are those of its latest command: it looks for new ones only when one arrives.
    """

    pid: int
    profile: str
    digest: str
    commands: int
    charged_ms: float
    late: int
    lost: int
    faulted: int
    options: dict[str, Any]
    faults: list[str]
    bus_ms: float
    # The plugin of a VM that started before an upgrade may report none of these.
    trace_ended: str | None = None  # "limit" or "error"
    runner_pid: int = 0  # of the process that runs the extensions, if there are any
    persona: str | None = None  # its digest
    revision: int = 0  # of the compiled settings that it can read


def read_counters(path: Path) -> Counters | None:
    """Return None if no plugin has written the file."""
    try:
        with blamed(path):
            values = formats.decode_json(path.read_bytes(), dict[str, Any], _FORMAT)
        return Counters(
            **{one.name: values[one.name] for one in fields(Counters) if one.name in values}
        )
    except (FileNotFoundError, ValueError, TypeError):
        return None


@dataclass(frozen=True)
class Status:
    """One VM's timing."""

    name: str
    uuid: str
    running: bool
    configured: Settings | None  # What the next start will use.
    counters: Counters | None  # The plugin's own report, if it is live.
    trace: Path | None  # Of this run or, once the VM has stopped, of its last traced one.
    problem: str | None  # Why the VM would not start, or does not run as it asks to.
    pending: bool  # `attach --live` has left settings that the next command will take up.

    @property
    def live(self) -> bool:
        return self.counters is not None


def files_of(domain: libvirt.virDomain) -> VmFiles:
    uuid, root = domain.UUIDString(), _root_of(domain)
    session = connection.is_session(domain.connect()) and root == Path("/")
    return VmFiles.session(uuid) if session else VmFiles.system(uuid, root)


def of(domain: libvirt.virDomain) -> Status:
    """Return a VM's status. It is read from files, so its libvirtd must be on this host."""
    root, files, uuid = _root_of(domain), files_of(domain), domain.UUIDString()
    running = bool(domain.isActive())
    counters = _counters(files, root, uuid) if running else None

    configured, pending = None, False
    problems: list[str] = []
    if counters:
        problems += _failures(files, root, uuid, counters)
    elif running and read_counters(files.status):
        problems.append(f"its swtpm has died, so it has no TPM: {_RESTART}")
    elif running and _asks_while_running(domain):
        problems.append(
            f"it asks for a profile, but its TPM is not timed: {REINSTALL}, then {_RESTART}"
        )
    try:
        definition = connection.definition(domain)
        if configured := metadata.parse(definition):
            profile = profiles.find(configured.profile)
            metadata.compile_for(definition, configured, profile)
            configured = configured.resolved(profile)
    except InputError as error:
        problems.append(str(error))
    try:
        pending = bool(counters and _awaits_command(domain, files, counters))
    except InputError as error:
        problems.append(str(error))
    problem = "; ".join(problems) or None

    traced = files.trace.exists() and (files.traced.exists() or not running)
    trace = files.trace if traced else None
    return Status(domain.name(), uuid, running, configured, counters, trace, problem, pending)


def _root_of(domain: libvirt.virDomain) -> Path:
    root = connection.root_of(domain.connect())
    if root is None:
        raise InputError("only the VM's own host can see its plugin: run this command there")
    return root


def _failures(files: VmFiles, root: Path, uuid: str, counters: Counters) -> Iterator[str]:
    """Name whatever the timed VM needs and has lost."""
    if counters.trace_ended or counters.lost:
        cause = _TRACE_ENDS.get(counters.trace_ended or "", "early: make room or raise trace_mib")
        lacking = f"its trace lacks the last {counters.lost} commands"
        yield f"{lacking}, and has ended {cause}, then {_RESTART}"
    elif files.traced.exists() and not files.trace.exists():
        yield f"its trace has been removed, so it has ended: {_RESTART}"
    if counters.runner_pid and b"extension.runner" not in _command_line(root, counters.runner_pid):
        yield f"the process that runs its extensions has ended, so their commands fail: {_RESTART}"
    if not _is_watched(files, root, uuid):
        yield f"its save watcher has ended, so a save may be slow or refused: {_RESTART}"


def _is_watched(files: VmFiles, root: Path, uuid: str) -> bool:
    pid = files.watcher.read_text().strip() if files.watcher.exists() else ""
    return bool(pid) and uuid.encode() in _command_line(root, pid)


def _awaits_command(domain: libvirt.virDomain, files: VmFiles, counters: Counters) -> bool:
    """Return whether the plugin is yet to take up the running XML. Raise if it never will."""
    deadline = time.monotonic() + _CHANGE_S
    while True:
        in_force = _header(files)
        asked = _asked(connection.definition(domain, as_running=True))
        if asked and asked.items() <= (in_force or asdict(counters)).items():
            return not all(
                getattr(counters, key) == in_force[key] for key in in_force.keys() & _KEYS
            )
        is_changing = files.next_settings.exists() or _header(files) != in_force
        if not is_changing or time.monotonic() > deadline:
            raise InputError(
                "its running XML is not what its TPM runs with, as after `virsh metadata --live`,"
                " which runs no hook: use `swtpm-timing attach --live`"
            )
        time.sleep(0.05)


def _header(files: VmFiles) -> dict[str, Any]:
    """The plugin ignores compiled settings that are gone or damaged."""
    try:
        return compiler.header_of(files.settings.read_text("utf-8"))
    except (OSError, ValueError):
        return {}


def _asked(running: Element) -> dict[str, Any] | None:
    if not (settings := metadata.parse(running)):
        return None
    return {
        "profile": settings.profile,
        "options": settings.options.pricing,
        "faults": list(map(str, settings.faults)),
    }


def _asks_while_running(domain: libvirt.virDomain) -> bool:
    return bool(namespaces.our_elements(connection.definition(domain, as_running=True)))


def _counters(files: VmFiles, root: Path, uuid: str) -> Counters | None:
    """Return the plugin's report, if the swtpm that wrote it still runs."""
    with contextlib.suppress(FileNotFoundError):
        report = read_counters(files.status)
        # swtpm's command line holds the place of its state, which libvirt names after the VM.
        state = files.source.read_bytes().rstrip(b"\n") if files.source.exists() else uuid.encode()
        if report and state in _command_line(root, report.pid):
            return report
    return None


def _command_line(root: Path, pid: int | str) -> bytes:
    """Return nothing for a process that has ended."""
    try:
        return (root / f"proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


@dataclass(frozen=True)
class SeenCommand:
    """A command, and how many before it went by too quickly to be read."""

    vm: str
    record: traces.Record
    missed: int


class Watcher:
    def __init__(self) -> None:
        self._latest: dict[str, traces.Record] = {}

    def look(self, domains: Iterable[libvirt.virDomain]) -> list[SeenCommand]:
        """Return the commands that have ended since the last look, oldest first."""
        seen_commands = []
        for domain in domains:
            with contextlib.suppress(FileNotFoundError):  # It is not timed, or has just stopped.
                for record in traces.recent(files_of(domain).recent):
                    latest = self._latest.get(domain.UUIDString())
                    # A VM that has started again counts from 1 again, but later.
                    if latest and record.seq <= latest.seq and record.time <= latest.time:
                        continue
                    missed = max(record.seq - latest.seq - 1, 0) if latest else 0
                    seen_commands.append(SeenCommand(domain.name(), record, missed))
                    self._latest[domain.UUIDString()] = record
        return sorted(seen_commands, key=lambda seen: seen.record.time)

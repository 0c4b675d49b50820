"""What a VM asks for, beside what its TPM is really doing."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

import libvirt

from swtpm_timing.errors import InputError
from swtpm_timing.plugin import compiler
from swtpm_timing.plugin.counters import Counters, read
from swtpm_timing.virt import connection
from swtpm_timing.virt.domain import metadata, tables
from swtpm_timing.virt.domain.metadata import Settings
from swtpm_timing.virt.layout import VmFiles


@dataclass(frozen=True)
class Status:
    """One VM's timing."""

    name: str
    uuid: str
    running: bool
    configured: Settings | None  # What the next start will use.
    counters: Counters | None  # The plugin's own report, if it is live.
    trace: Path | None  # Of this run or, once the VM has stopped, of its last traced one.
    problem: str | None  # Why the VM would not start, or runs without the profile it asks for.
    pending: bool  # `attach --live` has left settings that the next command will take up.

    @property
    def live(self) -> bool:
        return self.counters is not None


def files_of(domain: libvirt.virDomain) -> VmFiles:
    uuid = domain.UUIDString()
    session = connection.is_session(domain.connect())
    return VmFiles.session(uuid) if session else VmFiles.system(uuid, _root_of(domain))


def of(domain: libvirt.virDomain) -> Status:
    """Return a VM's status. It is read from files, so its libvirtd must be on this host."""
    root, files, uuid = _root_of(domain), files_of(domain), domain.UUIDString()
    running = bool(domain.isActive())
    counters = _counters(files, root, uuid) if running else None

    configured = problem = None
    pending = False
    try:
        definition = connection.definition(domain)
        if configured := metadata.parse(definition):
            tables.compile_for(definition, configured)
        if counters:
            pending = _awaits_command(domain, files, counters)
    except InputError as error:
        problem = str(error)
    if running and not counters and _asks_while_running(domain):
        problem = (
            "it asks for a profile, but its TPM is not timed: "
            "run `swtpm-timing libvirt install`, then shut the VM down and start it"
        )

    traced = files.trace.exists() and (files.traced.exists() or not running)
    trace = files.trace if traced else None
    return Status(domain.name(), uuid, running, configured, counters, trace, problem, pending)


def _root_of(domain: libvirt.virDomain) -> Path:
    root = connection.root_of(domain.connect())
    if root is None:
        raise InputError("only the VM's own host can see its plugin: run this command there")
    return root


def _awaits_command(domain: libvirt.virDomain, files: VmFiles, counters: Counters) -> bool:
    """Return whether the plugin is yet to take up the running XML. Raise if it never will."""
    settings = metadata.parse(connection.definition(domain, as_running=True))
    asked = settings and {
        "profile": settings.profile,
        "options": asdict(settings.options),
        "faults": list(map(str, settings.faults)),
    }
    if asked and asked.items() <= asdict(counters).items():
        return False
    with contextlib.suppress(OSError, ValueError):
        if asked and asked.items() <= compiler.header_of(files.table.read_text("utf-8")).items():
            return True
    raise InputError(
        "its running XML is not what its TPM runs with, as after `virsh metadata --live`, which"
        " runs no hook: use `swtpm-timing attach --live`"
    )


def _asks_while_running(domain: libvirt.virDomain) -> bool:
    return bool(metadata.candidates(connection.definition(domain, as_running=True)))


def _counters(files: VmFiles, root: Path, uuid: str) -> Counters | None:
    """Return the plugin's report, if the swtpm that wrote it still runs."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        report = read(files.status)
        # swtpm's command line holds the place of its state, which libvirt names after the VM.
        state = files.source.read_bytes().rstrip(b"\n") if files.source.exists() else uuid.encode()
        if report and state in (root / f"proc/{report.pid}/cmdline").read_bytes():
            return report
    return None

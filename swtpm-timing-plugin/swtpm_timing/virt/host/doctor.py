"""Finds the ways in which an installation can fail to time a VM that asks for it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import libvirt

from swtpm_timing._support import paths, stock
from swtpm_timing.errors import Error, InputError
from swtpm_timing.virt import companion, connection, layout, status
from swtpm_timing.virt.host import install, installation, selinux

_REINSTALL = "run `swtpm-timing libvirt install`"
_PARTS = {"hook": layout.HOOK, "wrapper": layout.WRAPPER, "plugin": layout.LIBRARY}


@dataclass(frozen=True)
class Finding:
    """One check. `problem` names the cause and the mend, and is None if all is well."""

    subject: str
    problem: str | None


def examine(daemon: libvirt.virConnect) -> Iterator[Finding]:
    root = connection.root_of(daemon)
    if root is None:
        raise InputError("only the host itself can see its installation: run `doctor` there")
    files = [Finding(part, _file_problem(root, path)) for part, path in _PARTS.items()]
    yield from files
    yield Finding("AppArmor rules", _apparmor_problem(root))
    if selinux.is_enabled() and root == Path("/") and os.geteuid() == 0:
        yield Finding(
            "SELinux module", None if selinux.is_loaded() else f"not loaded: {_REINSTALL}"
        )
    if not any(finding.problem for finding in files):
        yield Finding("a timed test VM", _probe_problem(daemon))
    for vm in sorted(map(status.of, daemon.listAllDomains()), key=lambda vm: vm.name):
        if vm.configured or vm.live or vm.problem:
            yield Finding(
                f"VM {vm.name}", vm.problem or _idle_settings(vm) or _companion_problem(vm, root)
            )


def _file_problem(root: Path, path: Path) -> str | None:
    file = layout.under(root, path)
    if not file.exists():
        return f"{path} is missing: {_REINSTALL}"
    if path != layout.LIBRARY and not stock.is_ours(file):
        return f"{path} is not swtpm-timing's: move it away, and {_REINSTALL}"
    if file.stat().st_mode & 0o555 != 0o555:
        return f"{path} is not readable and executable by all: {_REINSTALL}"
    if path == layout.LIBRARY and file.read_bytes() != paths.PRELOAD_LIBRARY.read_bytes():
        return f"{path} is damaged, or from another release than this one: {_REINSTALL}"
    return None


def _apparmor_problem(root: Path) -> str | None:
    lacking = installation.apparmor_files_without_rules(root)
    return f"{lacking[0]} lacks our rules: {_REINSTALL}" if lacking else None


def _probe_problem(daemon: libvirt.virConnect) -> str | None:
    if os.geteuid() != 0 and not connection.is_session(daemon):
        return "only root can start one: use sudo"
    try:
        unused = install.probe(daemon)
    except Error as error:
        return str(error)
    return unused and (
        f"libvirtd ignores {unused}: restart libvirtd, with {layout.WRAPPER.parent} ahead of the"
        " stock swtpm on its PATH"
    )


def _idle_settings(vm: status.Status) -> str | None:
    if vm.running and vm.configured and not vm.live:
        return "it got its profile after it started: shut it down and start it again"
    if vm.counters and vm.counters.lost:
        return (
            f"its trace lacks the last {vm.counters.lost} commands: make room on its disk or raise"
            " trace_mib, then shut the VM down and start it"
        )
    return None


def _companion_problem(vm: status.Status, root: Path) -> str | None:
    if not vm.live:
        return None
    program = os.fsencode(f"/{Path(companion.__file__).name}\0")
    for process in (root / "proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has just ended.
            arguments = (process / "cmdline").read_bytes()
            if program in arguments and vm.uuid.encode() in arguments:
                return None
    return (
        "its companion process has ended, so a save or a migration may lose a TPM reply:"
        " shut the VM down and start it again"
    )

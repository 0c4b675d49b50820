"""Finds the ways in which an installation can fail to time a VM that asks for it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import libvirt

from swtpm_timing._support import paths, system
from swtpm_timing.errors import Error, InputError
from swtpm_timing.launch.settings import Settings
from swtpm_timing.virt import connection, layout, metadata, selinux, status
from swtpm_timing.virt.host import apparmor, environment, probe
from swtpm_timing.virt.layout import REINSTALL

_PARTS = {"hook": layout.HOOK, "wrapper": layout.WRAPPER, "plugin": layout.LIBRARY}
_BUILT = {layout.WRAPPER: paths.WRAPPER, layout.LIBRARY: paths.PRELOAD_LIBRARY}


@dataclass(frozen=True)
class Diagnosis:
    """One check. `problem` names the cause and the fix, and is None if all is well."""

    subject: str
    problem: str | None


def examine(daemon: libvirt.virConnect) -> Iterator[Diagnosis]:
    root = connection.root_of(daemon)
    if root is None:
        raise InputError("only the host itself can see its installation: run `doctor` there")
    files = [Diagnosis(part, _file_problem(root, path)) for part, path in _PARTS.items()]
    if root == Path("/") and not files[0].problem:  # A lab runs the code of whoever started it.
        files.append(Diagnosis("the hook's Python", _python_problem()))
    yield from files
    yield Diagnosis("AppArmor rules", _apparmor_problem(root))
    if selinux.is_enabled() and root == Path("/") and os.geteuid() == 0:
        yield Diagnosis(
            "SELinux module", None if selinux.is_loaded() else f"not loaded: {REINSTALL}"
        )
    if not any(finding.problem for finding in files):
        yield Diagnosis("a timed test VM", _probe_problem(daemon, probe.TIMED))
        yield Diagnosis("an untimed test VM", _probe_problem(daemon, None))
        for version, names in _extensions_in_use(daemon):
            problem = _probe_problem(daemon, Settings("instant", extensions=names), version)
            yield Diagnosis(f"a TPM {version} test VM with {', '.join(names)}", problem)
    for vm in sorted(map(status.of, daemon.listAllDomains()), key=lambda vm: vm.name):
        if vm.configured or vm.live or vm.problem:
            yield Diagnosis(f"VM {vm.name}", vm.problem or _idle_settings(vm))


def _extensions_in_use(daemon: libvirt.virConnect) -> list[tuple[str, tuple[str, ...]]]:
    found = set()
    for domain in map(connection.definition, daemon.listAllDomains()):
        with contextlib.suppress(InputError):  # That VM's own finding says so.
            settings, version = metadata.parse(domain), metadata.tpm_version(domain)
            if settings and settings.extensions and version:
                found.add((version, settings.extensions))
    return sorted(found)


def _file_problem(root: Path, path: Path) -> str | None:
    file = layout.under(root, path)
    if not file.exists():
        return f"{path} is missing: {REINSTALL}"
    if path != layout.LIBRARY and not system.is_ours(file):
        return f"{path} is not swtpm-timing's: move it away, and {REINSTALL}"
    if file.stat().st_mode & 0o555 != 0o555:
        return f"{path} is not readable and executable by all: {REINSTALL}"
    if path in _BUILT and file.read_bytes() != _BUILT[path].read_bytes():
        return f"{path} is damaged, or from another release than this one: {REINSTALL}"
    return None


def _python_problem() -> str | None:
    python = environment.python_of(layout.HOOK)
    if not python or not python.exists():
        return f"it is gone: {REINSTALL}"
    if exposed := environment.writable_by_others(python):
        return f"libvirtd runs it as root, and other users can write to {exposed}: {REINSTALL}"
    is_copy = python == environment.COPIED_PYTHON
    if is_copy and environment.read_copy(layout.ENVIRONMENT) != environment.files_to_copy():
        return f"{layout.ENVIRONMENT} is a copy of another release than this one: {REINSTALL}"
    return None


def _apparmor_problem(root: Path) -> str | None:
    lacking = apparmor.files_without_rules(root)
    return f"{lacking[0]} lacks our rules: {REINSTALL}" if lacking else None


def _probe_problem(
    daemon: libvirt.virConnect, settings: Settings | None, tpm_version: str = "2.0"
) -> str | None:
    if os.geteuid() != 0 and not connection.is_session(daemon):
        return "only root can start one: use sudo"
    try:
        probe.Probe().run(daemon, settings, tpm_version)
    except probe.IgnoredError as ignored:
        return (
            f"{ignored}: restart libvirtd, with {layout.WRAPPER.parent} ahead of the stock swtpm on"
            " its PATH"
        )
    except Error as error:
        return str(error)
    return None


def _idle_settings(vm: status.Status) -> str | None:
    if vm.running and vm.configured and not vm.live:
        return "it got its profile after it started: shut it down and start it again"
    return None

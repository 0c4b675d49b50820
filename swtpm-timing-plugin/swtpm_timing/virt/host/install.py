"""Installs into the host's own libvirt, and proves with a VM that the running daemon took it up."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import libvirt

from swtpm_timing._support import paths, requirements
from swtpm_timing._support.messages import Progress
from swtpm_timing._support.stock import SYSTEM_PATH
from swtpm_timing.errors import Error
from swtpm_timing.virt import connection, diskless, layout, status
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.host import installation, selinux, system

_URI = "qemu:///system"
_ROOT = Path("/")


def install(progress: Progress) -> bool:
    """Return whether anything changed, once the running libvirtd has started a timed VM."""
    _require_root()
    requirements.require(requirements.HOST)
    with connection.connect(_URI):
        pass  # With no libvirtd to ask, change nothing.
    progress(f"Installing {layout.HOOK}, {layout.WRAPPER} and {layout.LIBRARY}")
    changed = _place()
    progress("Starting a small paused VM, to see that libvirtd uses them")
    if not (unused := _probe_host()):
        return changed

    restart = _restart_command()
    if restart is None or _list_vms(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
        how = f"run `{shlex.join(restart)}`" if restart else "restart libvirtd"
        raise Error(
            f"the files are in place, but the running libvirtd ignores {unused}: {how}, then run "
            "this command again. VMs keep running through a restart; a migration, save or backup "
            "that is under way does not"
        )
    progress(f"libvirtd ignores {unused} until it restarts, and runs no VM: {shlex.join(restart)}")
    system.run(restart)
    if unused := _probe_host():
        raise Error(
            f"libvirtd ignores {unused} even after a restart: see that it may read {layout.HOOK}, "
            f"and that {layout.WRAPPER.parent} comes before the stock swtpm on its PATH"
        )
    return True


def refresh() -> bool:
    """Bring an installation up to this release, without libvirtd. Return whether it changed."""
    _require_root()
    if not layout.HOOK.exists():
        raise Error("nothing is installed: run `swtpm-timing libvirt install`")
    return _place()


def uninstall(*, force: bool, keep_hook: bool = False) -> bool:
    """Remove the installation, and return whether there was one. libvirtd needs no restart.

    A hook that is kept refuses the VMs that ask for a profile.
    """
    _require_root()
    if not force and not keep_hook:
        try:
            timed = [name for name, asks in _list_vms(0).items() if asks]
        except Error as error:
            raise Error(f"cannot see which VMs are timed ({error}): use --force") from error
        if timed:
            raise Error(
                f"these VMs ask for a profile, and would silently run without it: "
                f"{', '.join(sorted(timed))}. Detach and stop them first, or use --force"
            )
    removed = installation.remove(_ROOT, keep_hook=keep_hook)
    if removed:
        _reload_apparmor()
        selinux.unload()
        selinux.relabel(layout.TRACES)
    return removed


def writable_by_others() -> Path | None:
    """Return a place through which a user other than root could change what the hook runs."""
    for code in (paths.PACKAGE, Path(sys.prefix).resolve()):
        for path in (code, *code.parents):
            facts = path.stat()
            if facts.st_uid != 0 or (facts.st_mode & 0o1002) == 0o0002:
                return path
    return None


def _place() -> bool:
    changed = installation.place(_ROOT)
    _reload_apparmor()
    selinux.load(layout.SELINUX_MODULE)
    selinux.relabel(layout.HOOK, layout.WRAPPER, layout.LIBRARY.parent, layout.RUN, layout.TRACES)
    return changed


def _require_root() -> None:
    if os.geteuid() != 0:
        raise Error(f"changing {layout.HOOK} needs root: use sudo")


def _list_vms(flags: int) -> dict[str, bool]:
    """Return the VMs' names, each with whether it asks for a profile now or at its next start."""
    with connection.connect(_URI) as daemon:
        return {
            domain.name(): any(
                metadata.candidates(connection.definition(domain, as_running=as_running))
                for as_running in (False, True)
            )
            for domain in daemon.listAllDomains(flags)
        }


def _probe_host() -> str | None:
    with connection.connect(_URI) as daemon:
        return probe(daemon)


def probe(daemon: libvirt.virConnect) -> str | None:
    """Start a timed VM, and return the part of the installation that libvirtd ignored, if any."""
    name = f"swtpm-timing-probe-{secrets.token_hex(4)}"
    timing = metadata.Settings("instant").element()
    # A session keeps its state elsewhere, and swtpm_setup then makes the TPM.
    with ExitStack() as stack:
        root = connection.root_of(daemon) or _ROOT
        if connection.is_session(daemon):
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        xml = stack.enter_context(diskless.definition(name, "2.0", timing, root))
        try:
            flags = libvirt.VIR_DOMAIN_START_PAUSED | libvirt.VIR_DOMAIN_START_AUTODESTROY
            domain = daemon.createXML(ElementTree.tostring(xml, encoding="unicode"), flags)
        except libvirt.libvirtError as error:
            if layout.WRAPPER_UNUSED in str(error):
                return "the wrapper"
            raise Error(f"the files are in place, but a timed VM did not start: {error}") from error
        try:
            return None if status.of(domain).live else "the hook"
        finally:
            domain.destroy()


def _restart_command() -> list[str] | None:
    if not Path("/run/systemd/system").is_dir():
        return None
    for unit in (f"{daemon}.service" for daemon in installation.DAEMONS):
        if subprocess.run(["systemctl", "is-active", "--quiet", unit], check=False).returncode == 0:
            return ["systemctl", "restart", unit]
    return None


def _reload_apparmor() -> None:
    """Reload the daemon's profile. Each VM's own is compiled afresh when it starts."""
    parser = shutil.which("apparmor_parser", path=SYSTEM_PATH)
    loaded = Path("/sys/kernel/security/apparmor/profiles")
    if not (parser and loaded.exists()):
        return
    names = {line.rpartition(" ")[0] for line in loaded.read_text().splitlines()}
    for daemon in installation.DAEMONS:
        profile = installation.APPARMOR / f"usr.sbin.{daemon}"
        if profile.exists() and names & {daemon, f"/usr/sbin/{daemon}"}:
            system.run([parser, "--replace", "--skip-read-cache", str(profile)])

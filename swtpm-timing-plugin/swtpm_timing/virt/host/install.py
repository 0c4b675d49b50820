"""Installs into the host's own libvirt, all or nothing, and proves with VMs that it works."""

import contextlib
import fcntl
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import libvirt

from swtpm_timing._support import lifetime, paths, processes, system
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error
from swtpm_timing.virt import connection, layout, namespaces, selinux
from swtpm_timing.virt.host import apparmor, environment, installation, probe

_URI = "qemu:///system"
_ROOT = Path("/")


_RELOAD_S = 1


def install(progress: Progress) -> bool:
    """Return whether anything changed, once libvirtd has started a timed and an untimed VM."""
    _require_root()
    system.require(system.HOST)
    with connection.connect(_URI) as daemon:  # With no libvirtd to ask, change nothing.
        connection.require_version(daemon.getLibVersion())
    with _all_or_nothing() as (place, test_vm):
        progress(f"Installing {layout.HOOK}, {layout.WRAPPER} and {layout.LIBRARY}")
        changed = place()
        progress("Starting two small paused VMs, one timed and one not")
        try:
            _prove(test_vm)
        except probe.IgnoredError:
            progress("Making libvirtd look for the hook and the wrapper")
            _prove_after_noticing(test_vm, progress)
            return True
    return changed


def refresh() -> bool:
    """Bring an installation up to this release. Return whether it changed.

    A change is tried with VMs if libvirtd answers, which it does not while an image is built.
    """
    _require_root()
    if not layout.HOOK.exists():
        raise Error("nothing is installed: run `swtpm-timing libvirt install`")
    connection.require_version(libvirt.getVersion())
    with _all_or_nothing() as (place, test_vm):
        changed = place()
        if changed and _libvirtd_answers():
            try:
                _prove(test_vm)
            except probe.IgnoredError:
                with looking_again():
                    _prove(test_vm)
    return changed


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
                f"{', '.join(sorted(timed))}. Detach and stop them first. --force overrides this,"
                " and stock swtpm then destroys any state of their extensions"
            )
    with _one_at_a_time():
        return _apply(installation.removed(_ROOT, keep_hook=keep_hook))


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    lock = os.open(layout.WRAPPER.parents[1], os.O_RDONLY)  # a folder, so that no file is left
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def _all_or_nothing() -> Iterator[tuple[Callable[[], bool], probe.Probe]]:
    """Yield a function that installs, and a test VM. Unless the block succeeds, undo it all."""
    with _one_at_a_time():
        before, wanted = (
            installation.present(_ROOT),
            installation.installed(_ROOT, environment.choose_python()),
        )
        test_vm = probe.Probe()

        def put_back() -> None:
            _apply(before)
            with contextlib.suppress(Error), connection.connect(_URI) as daemon:
                test_vm.clean_up(daemon)
            installation.apply(_ROOT, before)  # for the folders that the test VM was using

        try:
            with lifetime.on_failure(put_back):
                yield lambda: _apply(wanted), test_vm
        except (Error, OSError) as error:
            now = installation.present(_ROOT)
            restored = (now.files, now.copy) == (before.files, before.copy)
            outcome = "The host is as it was." if restored else "Run `swtpm-timing doctor`."
            raise Error(f"{error}\n{outcome}") from error


def _apply(wanted: installation.State) -> bool:
    module_before = installation.present(_ROOT).files.get(layout.SELINUX_MODULE)
    module = wanted.files.get(layout.SELINUX_MODULE)

    def load_rules() -> None:
        apparmor.reload()
        if not selinux.is_enabled():
            return
        # Loading a policy takes many seconds, so it is done only if it is needed.
        if module and (module != module_before or not selinux.is_loaded()):
            selinux.load(layout.SELINUX_MODULE)
        elif module_before and not module:
            selinux.unload()
        ours = (layout.HOOK, layout.WRAPPER, layout.LIBRARY.parent, layout.RUN, layout.TRACES)
        selinux.relabel(*ours, paths.SAVE_WATCHER)

    return installation.apply(_ROOT, wanted, load_rules)


def _prove(test_vm: probe.Probe) -> None:
    with connection.connect(_URI) as daemon:
        test_vm.run(daemon, probe.TIMED)
        test_vm.run(daemon, None)


def _prove_after_noticing(test_vm: probe.Probe, progress: Progress) -> None:
    began = time.time()
    try:
        with looking_again():
            _prove(test_vm)
    except probe.IgnoredError as ignored:
        if denied := [one for one in probe.since(began) if str(layout.HOOK) in one]:
            raise Error("\n".join([str(ignored), *denied])) from None
        advice = (
            f"see that it may read {layout.HOOK}, and that {layout.WRAPPER.parent} comes before the"
            " stock swtpm on its PATH"
        )
        if not (restart := restart_command()):
            raise Error(f"{ignored}: {advice}") from None
        if _list_vms(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
            raise Error(
                f"{ignored}: {advice}. If so, it needs a restart: run this again when no VM runs"
            ) from None
        progress(f"{ignored} until it restarts, and runs no VM: {shlex.join(restart)}")
        processes.output(restart)
        try:
            _prove(test_vm)
        except probe.IgnoredError as still:
            lines = [f"{still} even after a restart: {advice}", *probe.since(began)]
            raise Error("\n".join(lines)) from None


def _libvirtd_answers() -> bool:
    with contextlib.suppress(Error), connection.connect(_URI):
        return True
    return False


def _require_root() -> None:
    if os.geteuid() != 0:
        raise Error(f"changing {layout.HOOK} needs root: use sudo")


def _list_vms(flags: int) -> dict[str, bool]:
    """Return the VMs' names, each with whether it asks for a profile now or at its next start."""
    with connection.connect(_URI) as daemon:
        return {
            domain.name(): any(
                namespaces.our_elements(connection.definition(domain, as_running=as_running))
                for as_running in (False, True)
            )
            for domain in daemon.listAllDomains(flags)
        }


@contextlib.contextmanager
def looking_again() -> Iterator[None]:
    """Have libvirtd look for hooks now, and for swtpm when it starts a VM inside this block.

    A reload, which disturbs no VM and no client, does the first. libvirtd searches its PATH for
    swtpm again when the one that it knows has been updated, so that file's time is moved on by a
    second, and then put back.
    """
    for pid in _daemons():
        os.kill(pid, signal.SIGHUP)
    time.sleep(_RELOAD_S)
    swtpm = system.swtpm()
    before = Path(swtpm).stat()

    def set_time(later_ns: int = 0) -> None:
        with contextlib.suppress(OSError):  # With a read-only /usr, only a restart helps.
            os.utime(swtpm, ns=(before.st_atime_ns, before.st_mtime_ns + later_ns))

    with lifetime.on_failure(set_time):
        set_time(10**9)
        yield
        set_time()


def restart_command() -> list[str] | None:
    """Return the command that restarts libvirtd, if systemd manages it."""
    if not Path("/run/systemd/system").is_dir():
        return None
    for unit in (f"{daemon}.service" for daemon in layout.DAEMONS):
        if processes.run(["systemctl", "is-active", "--quiet", unit]).returncode == 0:
            return ["systemctl", "restart", unit]
    return None


def _daemons() -> list[int]:
    """Return the system's daemons: not a user's, nor those of a lab or a container."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has just ended.
            if (
                (process / "comm").read_text().strip() in layout.DAEMONS
                and process.stat().st_uid == 0
                and (process / "ns/pid").samefile("/proc/self/ns/pid")
                and layout.under(process / "root", layout.HOOK).samefile(layout.HOOK)
                and _handles_sighup(process)
            ):
                found.append(int(process.name))
    return found


def _handles_sighup(process: Path) -> bool:
    """A child that the daemon has just forked has its name too, and SIGHUP would kill that."""
    caught = (process / "status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (signal.SIGHUP - 1) & 1)

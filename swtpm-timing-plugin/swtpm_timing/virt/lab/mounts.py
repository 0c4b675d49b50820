"""Builds the lab's view of the file system, inside a mount namespace of its own.

libvirt's folders are compiled in, and the host need not have them. To mount over a folder that does
not exist without creating it on the host, its parent is replaced by a tmpfs that holds a mount of
each of the parent's other entries.
"""

import contextlib
import ctypes
import os
import shutil
import stat
import sys
from collections.abc import Collection
from pathlib import Path

from swtpm_timing.virt import layout

PRIVATE_FOLDERS = (
    Path("/etc/libvirt"),
    Path("/run/libvirt"),
    Path("/var/cache/libvirt"),
    Path("/var/lib/libvirt"),
    layout.CERTIFICATE_AUTHORITY,
    Path("/var/log/libvirt"),
    Path("/var/log/swtpm"),
    layout.LIBRARY.parent,
    layout.RUN,
    layout.TRACES,
)
PRIVATE_FILES = (Path("/etc/passwd"), Path("/etc/group"), layout.WRAPPER)

# AppArmor confines a program by its path, and the host's rules for /usr/sbin/libvirtd know nothing
# of the lab's hook and wrapper. The lab runs the same file under this name.
LIBVIRTD = Path("/run/libvirt/libvirtd")

# The administrator's profiles are shared with the lab, even if this is created after it starts.
_CONFIGURATION = Path("/etc/swtpm-timing")
_HOST_ETC = Path("/run/.host-etc")

# This package's Python environment again. Extensions run as swtpm's account, which cannot reach
# one that is under a private home.
_ENVIRONMENT = Path("/run/.python-environment")

# Through these libvirtd would register its VMs with the host's systemd and firewall, and an
# installation inside the lab would reach the host's services and AppArmor rules.
_HIDDEN = (Path("/run/dbus"), Path("/run/systemd"), Path("/etc/apparmor.d"), Path("/etc/init.d"))

_MS_REMOUNT, _MS_BIND, _MS_REC = 0x20, 0x1000, 0x4000
_MNT_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


def enter(root: Path) -> None:
    """Put the files under `root` in place of the host's, in this process's mount namespace."""
    private = (*PRIVATE_FOLDERS, *PRIVATE_FILES)
    _mount("proc", Path("/proc"), kind="proc")
    # With no cgroup file system in sight, libvirtd makes no groups on the host.
    _libc.umount2(b"/sys/fs/cgroup", _MNT_DETACH)
    for parent in sorted({path.parent for path in private}, reverse=True):
        if parent == _CONFIGURATION.parent:
            _bind(parent, _HOST_ETC)
        _rebuild(parent, without=(*private, *_HIDDEN, _CONFIGURATION))
    _CONFIGURATION.symlink_to(_HOST_ETC / _CONFIGURATION.name)
    for path in private:
        _bind(layout.under(root, path), path)
        # Drops `noexec`, which /tmp often has and the hook, wrapper and library cannot run under.
        _mount("none", path, _MS_REMOUNT | _MS_BIND)
    _bind(Path(shutil.which("libvirtd") or "libvirtd"), LIBVIRTD)
    if python().is_relative_to(_ENVIRONMENT):
        _bind(Path(sys.prefix), _ENVIRONMENT)


def python() -> Path:
    """Return this Python, by a path that every account can follow inside the lab."""
    prefix = Path(sys.prefix)
    if all(folder.stat().st_mode & stat.S_IXOTH for folder in prefix.resolve().parents):
        return Path(sys.executable)
    return _ENVIRONMENT / Path(sys.executable).relative_to(prefix)


def _rebuild(folder: Path, without: Collection[Path]) -> None:
    descriptor = os.open(folder, os.O_PATH)
    original = Path(f"/proc/self/fd/{descriptor}")
    _mount("tmpfs", folder, kind="tmpfs", options="mode=755")
    for entry in original.iterdir():
        target = folder / entry.name
        if target in without:
            continue
        with contextlib.suppress(FileNotFoundError):  # The host has just removed it.
            if entry.is_symlink():
                target.symlink_to(entry.readlink())
            else:
                _bind(entry, target)
    os.close(descriptor)


def _bind(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
    else:
        target.touch()
    _mount(str(source), target, _MS_BIND | _MS_REC)


def _mount(source: str, target: Path, flags: int = 0, kind: str = "", options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    if _libc.mount(*paths, kind.encode(), ctypes.c_ulong(flags), options.encode()):
        number = ctypes.get_errno()
        raise OSError(number, f"cannot mount: {os.strerror(number)}", str(target))

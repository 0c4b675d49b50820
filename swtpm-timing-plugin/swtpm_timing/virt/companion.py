"""Runs beside a timed VM's swtpm, for what the hook cannot do: libvirt waits for a hook.

It notes the VM's figures in its running XML (`figures`). And it tells the plugin while libvirt
saves or migrates the VM (preload/saving.c). libvirt has neither a hook nor an event for the start
of such a job, but records it in the VM's status file before it tells QEMU anything.

There is one of these for each timed VM, so it imports nothing of this package.
"""

import contextlib
import ctypes
import os
import select
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

_JOBS = ("save", "snapshot", "migration out")
_IN_MOVED_TO = 0x80
_RETRY_S = 1


def start(fifo: Path, swtpm_pid: int, name: str, metadata: list[str]) -> None:
    """Start the companion of the VM `name`. `metadata` is the arguments for `virsh metadata`."""
    if not shutil.which("virsh"):
        raise OSError("a timed VM needs virsh on its host: install the package libvirt-clients")
    environment = {"PATH": os.environ["PATH"], "LIBVIRT_AUTOSTART": "0"}
    folder = _status_folder(swtpm_pid)
    if os.geteuid() == 0:
        environment["LIBVIRT_DEFAULT_URI"] = "qemu:///system"
    else:
        environment["LIBVIRT_DEFAULT_URI"] = "qemu:///session"
        environment["XDG_RUNTIME_DIR"] = str(folder).removesuffix("/libvirt/qemu/run")
    # Opened here, so that a failure stops the VM's start.
    passed = [os.open(fifo, os.O_RDWR | os.O_NONBLOCK), os.pidfd_open(swtpm_pid), _watch(folder)]
    arguments = [*map(str, passed), str(folder / f"{name}.xml"), *metadata]
    subprocess.Popen(
        [sys.executable, "-I", "-B", "-S", __file__, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=environment,
        pass_fds=passed,
        start_new_session=True,
    )


def is_saving(status: ElementTree.Element) -> bool:
    """Return whether the TPM must hold no reply, going by libvirt's status file.

    A TIS loses nothing, so it stays timed in a live migration until the VM is paused.
    """
    job = status.find("job")
    is_crb = status.find("domain/devices/tpm[@model='tpm-crb']") is not None
    is_paused = status.get("state") == "paused"
    return job is not None and job.get("async") in _JOBS and (is_crb or is_paused)


def _status_folder(swtpm_pid: int) -> Path:
    """A hook is not told where a session's is. swtpm's socket is in a folder inside it."""
    arguments = os.fsdecode(Path(f"/proc/{swtpm_pid}/cmdline").read_bytes()).split("\0")
    socket = arguments[arguments.index("--ctrl") + 1].partition("path=")[2]
    return Path(socket).parents[1]


def _watch(folder: Path) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    changes: int = libc.inotify_init1(os.O_CLOEXEC)
    if changes < 0 or libc.inotify_add_watch(changes, os.fsencode(folder), _IN_MOVED_TO) < 0:
        cause = os.strerror(ctypes.get_errno())
        raise OSError(f"cannot watch {folder} ({cause}): raise the limits in /proc/sys/fs/inotify")
    return changes


def _set_metadata(arguments: list[str]) -> None:
    """libvirt holds the call until the VM has started, or gives up on it after 30 s."""
    while subprocess.run(["virsh", "metadata", *arguments], check=False).returncode:
        time.sleep(_RETRY_S)


def _follow(fifo: int, swtpm: int, changes: int, status_file: Path) -> None:
    told = False
    while swtpm not in select.select([swtpm, changes], [], [])[0]:
        os.read(changes, 1 << 16)
        with contextlib.suppress(OSError, ElementTree.ParseError):
            saving = is_saving(ElementTree.parse(status_file).getroot())
            if saving and not told:
                os.write(fifo, b"!")
            elif told and not saving:
                os.read(fifo, 1)
            told = saving


if __name__ == "__main__":
    threading.Thread(target=_set_metadata, args=(sys.argv[5:],), daemon=True).start()
    _follow(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))

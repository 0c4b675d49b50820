"""Process 1 of a lab: sets up its mounts, runs its daemons, and takes everything down with it.

When process 1 of a PID namespace ends, however it ends, the kernel ends all the others. SIGTERM
stops the lab; SIGHUP restarts its libvirtd. The lab also stops if its standard input is a pipe and
the other end closes.
"""

import contextlib
import os
import signal
import socket
import stat
import sys
import threading
import time
from pathlib import Path

from swtpm_timing.virt.lab import mounts

_GRACE_S = 5
_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}


def main(root: Path, pid_file: Path, hostname: str) -> None:
    if os.getpid() != 1:
        sys.exit("this is a part of `swtpm-timing lab up`, and cannot run alone")
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    # /proc is still the host's, so this is the number by which the host knows this process.
    outer_pid = Path("/proc/self").readlink()
    pid_file.write_text(f"{outer_pid}\n")
    (root / "proc").symlink_to(f"/proc/{outer_pid}/root/proc")
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    socket.sethostname(hostname)
    mounts.enter(root)
    try:
        _supervise()
    finally:
        _end_the_others()


def _stop_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _supervise() -> None:
    virtlogd, libvirtd = _spawn(Path("virtlogd")), _spawn(mounts.LIBVIRTD)
    restarting = False
    while (number := signal.sigwait(_SIGNALS)) != signal.SIGTERM:
        if number == signal.SIGHUP:
            restarting = True
            os.kill(libvirtd, signal.SIGTERM)
        ended = _reap()
        if restarting and libvirtd in ended:
            restarting, libvirtd = False, _spawn(mounts.LIBVIRTD)
        elif ended & {virtlogd, libvirtd}:
            return


def _spawn(daemon: Path) -> int:
    no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    command = [daemon.name, "--pid-file", f"/run/libvirt/{daemon.name}.pid"]
    return os.posix_spawnp(daemon, command, os.environ, file_actions=[no_input], setsigmask=())


def _reap() -> set[int]:
    ended = set()
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return ended


def _others() -> list[int]:
    return [int(entry.name) for entry in Path("/proc").glob("[0-9]*") if entry.name != "1"]


def _end_the_others() -> None:
    """Give QEMU and swtpm the chance to flush their files, as `virsh destroy` does."""
    for pid in _others():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_S
    while _others() and time.monotonic() < deadline:
        signal.sigtimedwait({signal.SIGCHLD}, 0.1)
        _reap()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])

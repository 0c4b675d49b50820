"""Makes a running libvirtd notice a new hook or wrapper. It looks for both only when it starts."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from swtpm_timing._support import processes, stock, undo
from swtpm_timing.virt import layout

_RELOAD_S = 1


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
    swtpm = stock.swtpm()
    before = Path(swtpm).stat()

    def set_time(later_ns: int = 0) -> None:
        with contextlib.suppress(OSError):  # With a read-only /usr, only a restart helps.
            os.utime(swtpm, ns=(before.st_atime_ns, before.st_mtime_ns + later_ns))

    with undo.on_failure(set_time):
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

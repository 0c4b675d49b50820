"""Boots a tree's own systemd, for checks that need Debian's services as they come."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing.errors import Error
from tools.chroots import tree

# With a network of its own, nothing that a service does to interfaces or rules reaches the host.
_NAMESPACES = ("--cgroup", "--net")
# The kernel's modules and clock are the host's.
_INIT = """
mount -t cgroup2 cgroup2 /sys/fs/cgroup
exec setpriv --bounding-set=-sys_module,-sys_time env -i container=other /lib/systemd/systemd
"""
_AWAIT = "until [ -S /run/systemd/private ]; do sleep 0.2; done; systemctl start multi-user.target"
_TIMEOUT_S = 120


@contextmanager
def booted(chroot: tree.Chroot) -> Iterator[Callable[[str], None]]:
    """Yield a function like `Chroot.run`, whose scripts share one running system."""
    with _cgroup() as group:
        join = ("sh", "-ec", 'echo $$ >"$0"; exec "$@"', str(group / "cgroup.procs"))
        command = [*join, *chroot.command("sh", "-ec", _INIT, namespaces=_NAMESPACES)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, umask=0o022) as outer:
            try:
                enter = ["nsenter", "--all", f"--target={_systemd_of(outer.pid)}"]
                tree.call([*enter, "timeout", str(_TIMEOUT_S), "sh", "-c", _AWAIT], "booting")
                yield lambda script: tree.call([*enter, *tree.as_user(tree.USER, script)], script)
            finally:
                outer.kill()


@contextmanager
def _cgroup() -> Iterator[Path]:
    """Yield a new control group below ours, which systemd takes for the whole hierarchy."""
    find = ["findmnt", "--first-only", "--noheadings", "--types=cgroup2", "--output=TARGET"]
    top = subprocess.check_output(find, text=True).strip()
    ours = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    group = Path(tempfile.mkdtemp(prefix="swtpm-timing-chroot-", dir=Path(top, ours)))
    group.chmod(0o755)
    try:
        yield group
    finally:
        _wait(lambda: "populated 0" in (group / "cgroup.events").read_text(), "stop")
        for folder in sorted(group.rglob(""), reverse=True):
            folder.rmdir()


def _systemd_of(parent: int) -> str:
    def child() -> str:
        return Path(f"/proc/{parent}/task/{parent}/children").read_text().strip()

    _wait(
        lambda: bool(child()) and Path("/proc", child(), "comm").read_text() == "systemd\n", "start"
    )
    return child()


def _wait(done: Callable[[], bool], action: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while not done():
        if time.monotonic() > deadline:
            raise Error(f"the chroot's systemd did not {action} within {_TIMEOUT_S} s")
        time.sleep(0.1)

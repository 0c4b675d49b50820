"""Runs the programs that build an image, so that none of them can outlive the build."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import Progress, tail
from swtpm_timing._support.system import SYSTEM_PATH
from swtpm_timing.errors import Error

# Put before a command, ends it when this process ends, even by SIGKILL.
KILLED_WITH_PARENT = ("setpriv", "--pdeathsig=KILL")

_REPORT_EVERY_S = 15
_NOBODY = 65534
_AS_READER = (
    *(f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--no-new-privs"),
    *(f"--{kind}-caps=-all,+dac_read_search" for kind in ("inh", "ambient")),
)

# A step has its own processes and mounts. When the first of those processes ends, the kernel ends
# all others, even daemons that a package started, and drops the mounts.
_CONTAINED = ("--pid", "--mount-proc", "--kill-child")
_INIT = ("sh", "-c", 'trap "exit 1" TERM; "$@" & wait $!', "step")
# No device can be made in a user namespace, so a tree borrows the harmless ones.
_LEND_DEVICES = """set -e; dev=$1/dev; shift
test ! -L "$dev"; mount -t tmpfs -o mode=755 tmpfs "$dev"; ln -s /proc/self/fd "$dev/fd"
for name in null zero full random urandom; do
    : >"$dev/$name"; mount --bind "/dev/$name" "$dev/$name"
done
exec "$@"
"""


def qemu_img(*arguments: str | Path, writes: Path | None = None) -> str:
    """Run it, and return its output.

    It parses users' images, so root lends it only the right to read, and the one file to write.
    """
    is_root = os.geteuid() == 0
    with ExitStack() as stack:
        if writes and is_root:
            writes.touch()
            os.chown(writes, _NOBODY, -1)
            stack.callback(os.chown, writes, 0, -1)
        command = [*KILLED_WITH_PARENT, *_AS_READER * is_root, "qemu-img", *arguments]
        return processes.output(command, title=f"qemu-img {arguments[0]}")


def require_namespaces() -> None:
    done = processes.run([*_unshare(), "true"])
    if done.returncode:
        raise Error(
            f"building a guest without root needs a user namespace:\n{tail(done.stderr)}\n"
            "The kernel must allow one (on Ubuntu: sudo sysctl"
            " kernel.apparmor_restrict_unprivileged_userns=0), and you need ids in /etc/subuid and"
            " /etc/subgid (sudo usermod --add-subuids 900000-965535 --add-subgids 900000-965535"
            ' "$USER"). Or import a guest that was built elsewhere: see `swtpm-timing image import`'
        )


def _unshare() -> list[str]:
    return ["unshare", *(["--map-root-user", "--map-auto"] if os.geteuid() else []), *_CONTAINED]


def run(
    title: str, command: Sequence[str | Path], progress: Progress, tree: Path | None = None
) -> None:
    """Run one step as root, if only of a user namespace. It may enter the root file system `tree`.

    Its output is shown only if it fails.
    """
    if tree:
        command = ["sh", "-c", _LEND_DEVICES, "step", tree, *command]
    progress(title)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [*KILLED_WITH_PARENT, *_unshare(), *_INIT, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            umask=0o022,
            env=os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), SYSTEM_PATH])},
        )
        try:
            while not _ended(process, _REPORT_EVERY_S):
                progress(f"{title}: {time.monotonic() - start:.0f} s so far")
        finally:
            while process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                _ended(process, 1)
        if process.returncode:
            log.seek(0)
            raise Error(f"{title} failed:\n{tail(log.read())}")


def _ended(process: "subprocess.Popen[bytes]", within_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(within_s)
    return process.returncode is not None

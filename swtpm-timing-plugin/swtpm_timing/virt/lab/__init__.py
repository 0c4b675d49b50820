"""A private libvirtd, with the hook and wrapper installed, that leaves the host's libvirt alone.

The lab's folder holds a tree, `root`, with its own /etc/libvirt, /run/libvirt and so on. The
daemons see that tree in place of the host's (`mounts`) and live in a PID namespace of their own
(`init`). The network is the host's. A lock, held for as long as any of its processes lives,
says whether a lab runs.
"""

import contextlib
import fcntl
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import libvirt

from swtpm_timing._support import requirements
from swtpm_timing._support.stock import SYSTEM_PATH
from swtpm_timing.errors import Error, InputError
from swtpm_timing.virt import layout
from swtpm_timing.virt.connection import connect, require_version
from swtpm_timing.virt.lab import config

DEFAULT_DIRECTORY = Path("/var/lib/swtpm-timing/lab")

_PATH = f"{layout.WRAPPER.parent}:{SYSTEM_PATH}"
# The host's later mounts and unmounts reach the lab; none of the lab's reach the host.
_UNSHARE = ("unshare", "--mount", "--propagation=slave", "--uts", "--pid", "--fork", "--kill-child")
_MAX_SOCKET_PATH_BYTES = 107
_TIMEOUT_S = 120


class Lab:
    """The lab in `directory`, whether it runs or not, and whichever process started it."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).resolve()
        self.root = self.directory / "root"
        self.log = self.directory / "lab.log"
        self._lock = self.directory / "lab.lock"
        self._pid_file = self.directory / "lab.pid"
        self._socket = layout.under(self.root, layout.SOCKET)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def uri(self) -> str:
        return f"qemu+unix:///system?socket={quote(os.fsencode(self._socket))}"

    @property
    def running(self) -> bool:
        _require_root()
        try:
            with self._lock.open("rb") as lock:
                return not _try_lock(lock, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def up(self, *, tethered: bool = False) -> None:
        """Start the lab unless it runs. With `tethered` it ends when this process does."""
        if self.running:
            self._wait_for_libvirtd()
            return
        self._check()
        try:
            self._start(tethered)
            self._wait_for_libvirtd()
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        """End the lab's VMs and daemons. Once signalled, the lab does so even if we are stopped."""

        _require_root()

        def stopped() -> bool:
            self._signal(signal.SIGTERM)
            return not self.running

        self._wait(stopped, "stop")
        if self._process:
            self._process.communicate()
            self._process = None

    def restart_libvirtd(self) -> None:
        """Restart the lab's libvirtd. Its VMs keep running."""
        pid_file = self.root / "run/libvirt/libvirtd.pid"
        before = pid_file.read_text()

        def replaced() -> bool:
            with contextlib.suppress(FileNotFoundError):
                return pid_file.read_text() not in ("", before)
            return False

        self._signal(signal.SIGHUP)
        self._wait(replaced, "restart libvirtd")
        self._wait_for_libvirtd()

    def inside(self, *command: str | Path) -> list[str]:
        """Return a command line that runs `command` with the lab's view of files and processes."""
        pid = self._pid_file.read_text().strip()
        return ["nsenter", "--target", pid, "--mount", "--pid", "--uts", *map(str, command)]

    def _check(self) -> None:
        requirements.require(requirements.LAB)
        require_version(libvirt.getVersion())
        excess = len(os.fsencode(self._socket)) - _MAX_SOCKET_PATH_BYTES
        if excess > 0:
            raise InputError(
                f"{self.directory} is too long a path for the lab's socket: "
                f"choose one at least {excess} characters shorter"
            )
        if self.directory.exists() and not self._lock.exists() and any(self.directory.iterdir()):
            raise InputError(f"{self.directory} holds other files: give the lab an empty folder")

    def _start(self, tethered: bool) -> None:
        layout.make_folder(self.directory)
        # Whoever can write here, or reach the socket, is root.
        os.chown(self.directory, 0, 0)
        self.directory.chmod(0o700)
        with self._lock.open("ab") as lock:
            while not _try_lock(lock, fcntl.LOCK_EX):
                if self.running:  # Another process is starting it.
                    return
            config.write(self.root)
            # Migration needs hosts of different names; libvirt asks DNS about a name with no dot.
            hostname = f"lab-{secrets.token_hex(4)}.localhost"
            init = [sys.executable, "-I", "-B", "-m", f"{__name__}.init"]
            with self.log.open("wb") as log:
                self._process = subprocess.Popen(
                    [*_UNSHARE, *init, self.root, self._pid_file, hostname],
                    stdin=subprocess.PIPE if tethered else subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env={"PATH": _PATH, "LIBVIRT_DRIVER_DIR": str(config.DRIVER_FOLDER)},
                    umask=0o022,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )

    def _wait_for_libvirtd(self) -> None:
        def answers() -> bool:
            if not self.running:
                last_lines = self.log.read_text(errors="replace").strip().splitlines()[-3:]
                raise Error("\n".join(["the lab did not start:", *last_lines]))
            with contextlib.suppress(Error), connect(self.uri):
                return True
            return False

        self._wait(answers, "start")

    def _signal(self, number: signal.Signals) -> None:
        # Early in a start the number is missing, or is that of an earlier run.
        with contextlib.suppress(FileNotFoundError, ValueError, ProcessLookupError):
            pid = int(self._pid_file.read_text())
            if os.fsencode(self._pid_file) in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, number)

    def _wait(self, done: Callable[[], bool], action: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not done():
            if time.monotonic() > deadline:
                raise Error(f"the lab did not {action} within {_TIMEOUT_S} s: see {self.log}")
            time.sleep(0.05)


@contextlib.contextmanager
def temporary_lab() -> Iterator[Lab]:
    """Start a lab in a fresh folder; stop it and remove the folder afterwards."""
    _require_root()
    # Not $TMPDIR, which may be too long a path for a socket.
    with tempfile.TemporaryDirectory(prefix="swtpm-lab-", dir="/tmp") as directory:
        lab = Lab(Path(directory))
        try:
            lab.up(tethered=True)
            yield lab
        finally:
            lab.down()


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _require_root() -> None:
    if os.geteuid() != 0:
        raise Error("the lab needs root, to give its libvirtd private mounts: use sudo")

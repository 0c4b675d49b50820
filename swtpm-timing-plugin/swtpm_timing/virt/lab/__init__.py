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
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote
from xml.etree.ElementTree import Element

import libvirt

from swtpm_timing._support import processes, system
from swtpm_timing._support.accounts import Account
from swtpm_timing._support.system import SYSTEM_PATH
from swtpm_timing.errors import Error, InputError
from swtpm_timing.virt import layout
from swtpm_timing.virt.connection import connect, require_version
from swtpm_timing.virt.host import installation
from swtpm_timing.virt.lab import mounts

DEFAULT_DIRECTORY = Path("/var/lib/swtpm-timing/lab")

_PATH = f"{layout.WRAPPER.parent}:{SYSTEM_PATH}"
# The host's later mounts and unmounts reach the lab; none of the lab's reach the host.
_UNSHARE = ("unshare", "--mount", "--propagation=slave", "--uts", "--pid", "--fork", "--kill-child")
_MAX_SOCKET_PATH_BYTES = 107
_TIMEOUT_S = 120


_LIBVIRTD_CONF = """\
auth_unix_ro = "none"
auth_unix_rw = "none"
unix_sock_ro_perms = "0700"
unix_sock_rw_perms = "0700"
host_uuid = "{host_uuid}"
"""

# QEMU and swtpm each run under an account of their own, as they do on a host.
_QEMU_ID = 64055  # Debian keeps it for libvirt-qemu
_QEMU_CONF = f"""\
user = "+{_QEMU_ID}"
group = "+{_QEMU_ID}"
security_driver = "none"
cgroup_controllers = []
namespaces = []
"""
_KVM = Path("/dev/kvm")

# The others (network, nwfilter, interface, nodedev) act on the host's firewall and devices.
_DRIVERS = ("qemu", "secret", "storage")
DRIVER_FOLDER = Path("/etc/libvirt/drivers")

# The package that creates this account also starts a daemon, so the host may lack it.
_ACCOUNTS = {
    Path("/etc/passwd"): "libvirt-qemu:x:{qemu}:{qemu}::/nonexistent:/usr/sbin/nologin\n",
    Path("/etc/group"): "libvirt-qemu:x:{qemu}:\nlab-kvm:x:{kvm}:libvirt-qemu\n",
}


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

    def inside(self, *command: str | Path) -> list[str]:
        """Return a command line that runs `command` with the lab's view of files and processes."""
        pid = self._pid_file.read_text().strip()
        return ["nsenter", "--target", pid, "--mount", "--pid", "--uts", *map(str, command)]

    def share(self, files: Path, image: Path, name: str) -> None:
        """Let QEMU use a guest's folder in /tmp, and read an image's folder as `name` in it."""
        os.chown(files, -1, _QEMU_ID)
        files.chmod(0o750)
        (files / name).mkdir(exist_ok=True)
        processes.output(
            self.inside("mount", "--no-mtab", "--bind", "-o", "ro", image, files / name)
        )

    @contextlib.contextmanager
    def timing(self, domain: Element) -> Iterator[None]:
        """Surround the start of a VM. Here the hook does all the work."""
        yield

    def _check(self) -> None:
        system.require(system.LAB)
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
            write(self.root)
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
                    env={"PATH": _PATH, "LIBVIRT_DRIVER_DIR": str(DRIVER_FOLDER)},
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
    from swtpm_timing.virt.lab.session import SessionLab

    # Not $TMPDIR, which may be too long a path for a socket.
    with tempfile.TemporaryDirectory(prefix="swtpm-lab-", dir="/tmp") as directory:
        lab = (SessionLab if os.geteuid() else Lab)(directory)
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
        raise Error("a lab for your own VMs needs root, to give its libvirtd the hook: use sudo")


def write(root: Path) -> None:
    """Make `root` ready for a start. Defined VMs, their TPMs' state and logs are kept."""
    for stale in (root / "run", layout.under(root, DRIVER_FOLDER)):
        if stale.exists():
            shutil.rmtree(stale)
    (root / "proc").unlink(missing_ok=True)
    for folder in (*mounts.PRIVATE_FOLDERS, DRIVER_FOLDER):
        layout.make_folder(layout.under(root, folder))

    host_uuid = uuid.uuid4()
    (root / "etc/libvirt/libvirtd.conf").write_text(_LIBVIRTD_CONF.format(host_uuid=host_uuid))
    layout.under(root, layout.QEMU_CONF).write_text(_QEMU_CONF)
    for path, account in _ACCOUNTS.items():
        layout.under(root, path).write_bytes(
            path.read_bytes() + account.format(qemu=_QEMU_ID, kvm=qemu_account().groups[0]).encode()
        )
        layout.under(root, path).chmod(0o644)
    for driver in drivers():
        (layout.under(root, DRIVER_FOLDER) / driver.name).symlink_to(driver)
    # swtpm_setup keeps its certificate authority here, and runs as swtpm's account.
    shutil.chown(
        layout.under(root, layout.CERTIFICATE_AUTHORITY), layout.swtpm_account(root).pw_uid
    )
    installation.place(root, mounts.python())


def qemu_account() -> Account:
    """Return the account under which root runs QEMU. Its other group may open /dev/kvm."""
    return Account(_QEMU_ID, _QEMU_ID, ((_KVM.exists() and _KVM.stat().st_gid) or _QEMU_ID,))


def drivers() -> list[Path]:
    for pattern in ("lib/*/libvirt", "lib*/libvirt"):
        for qemu in Path("/usr").glob(f"{pattern}/connection-driver/libvirt_driver_qemu.so"):
            return [qemu.with_name(f"libvirt_driver_{name}.so") for name in _DRIVERS]
    raise Error("libvirt's QEMU driver is missing: install libvirt-daemon-driver-qemu")

"""A running guest, as a scenario uses it."""

import re
import shlex
import subprocess
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.faults import Fault
from swtpm_timing.guests import domain
from swtpm_timing.guests.ssh import Ssh
from swtpm_timing.virt import attachment
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.lab import Lab

_TIMEOUT_S = 180


TIMEOUT_S = 300.0

_READY = "swtpm-timing: guest ready"  # from guest-ready.service
_GIVEN_UP = re.compile(
    "Kernel panic|No bootable (?:device|option)|UEFI Interactive Shell|Security Violation"
    "|You are in emergency mode|Dropping to a shell"
)
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\]\d+\x07")
_LOGIN_S = 30
_REFUSED_S = 90  # sshd may start before the key is there, or before users may log in
_POWER_OFF_S = 300


def virsh(uri: str, verb: str, *arguments: str | Path) -> str:
    """Run one command and return what it prints."""
    command = ["virsh", "--quiet", "--connect", uri, verb, *arguments]
    return processes.output(command, title=f"virsh {verb}", timeout_s=_TIMEOUT_S)


class Guest:
    """A VM that `machines` started. Nothing here waits for it longer than `timeout_s`."""

    def __init__(
        self, lab: Lab, hardware: domain.Hardware, folder: Path, timeout_s: float = TIMEOUT_S
    ) -> None:
        self.lab, self.uri = lab, lab.uri
        self.hardware = hardware
        self.folder = folder  # on the host; goes with the VM
        self.console = folder / domain.CONSOLE
        self.timeout_s = timeout_s
        self.address: str | None = None  # on the link between guests
        self.trace: Path | None = None  # None on stock swtpm
        self._ports: dict[int, int] = {}
        self._earlier_boots_bytes = 0  # of the console
        self.ssh = Ssh(hardware.image, self.port(22), folder)

    @property
    def ek_issuer(self) -> Path:
        """The certificate, in PEM, of the authority that signed this TPM's EK certificate."""
        return self.folder / "issuercert.pem"

    def run(self, command: str, stdin: bytes = b"") -> str:
        """Run a shell command as root and return its output, or raise `CommandFailed`."""
        return self.ssh.run(command, stdin, self.timeout_s).decode(errors="replace")

    def spawn(self, command: str) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        """Run a shell command beside the body of a `with`, which gets its pipes."""
        return self.ssh.spawn(command)

    def read(self, path: str) -> bytes:
        return self.ssh.run(f"cat -- {shlex.quote(path)}", b"", self.timeout_s)

    def write(self, path: str, content: bytes) -> None:
        self.run(f"cat >{shlex.quote(path)}", content)

    def port(self, guest_port: int) -> int:
        """Return a port on the host's 127.0.0.1 that leads to a TCP port of the guest."""
        if guest_port not in self._ports:
            # The kernel picks the port and QEMU holds it, so no other process can take it.
            self._monitor(f"hostfwd_add {domain.HOST_NETDEV} tcp:127.0.0.1:0-:{guest_port:d}")
            row = rf"HOST_FORWARD\]\s+\d+\s+127\.0\.0\.1\s+(\d+)\s+\S+\s+{guest_port}\s"
            found = re.search(row, self._monitor("info usernet"))
            if not found:
                raise Error(f"QEMU did not forward a port to the guest's port {guest_port}")
            self._ports[guest_port] = int(found[1])
        return self._ports[guest_port]

    def set_faults(self, *specs: str) -> None:
        """Give a timed TPM just these faults, spelt as for `--fault`. Its seed starts again."""
        faults = tuple(map(Fault.from_spec, specs))
        with connect(self.uri) as connection:
            vm = connection.lookupByName(self.hardware.name)
            attachment.change(vm, lambda settings: replace(settings, faults=faults))

    def power_on(self) -> None:
        """Start a machine that has run nothing yet, and wait for its boot."""
        self.start()
        self.wait_for_boot()

    def start(self) -> None:
        virsh(self.uri, "resume", self.hardware.name)

    def reboot(self) -> None:
        """Reset the machine, TPM included, and wait for it. The link between guests stays down."""
        self.reset()
        self.wait_for_boot()

    def reset(self) -> None:
        self.run("sync")
        self.ssh.close()
        self._earlier_boots_bytes = self.console.stat().st_size
        virsh(self.uri, "reset", self.hardware.name)

    def power_off(self) -> None:
        """Shut down in order: by a command, or else by the power button."""
        deadline = time.monotonic() + _POWER_OFF_S
        if self.hardware.image.user:
            with suppress(Error):  # The connection may end first.
                self.run("poweroff")
        while self.hardware.name in virsh(self.uri, "list", "--name").splitlines():
            if time.monotonic() > deadline:
                raise Error(f"the guest did not power off within {_POWER_OFF_S} s")
            if not self.hardware.image.user:  # Again and again, as nothing may be listening yet.
                with suppress(Error):
                    virsh(self.uri, "shutdown", self.hardware.name)
            time.sleep(1)

    def wait_for_boot(self) -> None:
        self.log_in()
        if self.hardware.image.is_foreign:
            self.run("timeout 120 systemctl is-system-running --wait || true")

    def log_in(self) -> None:
        """Wait until a guest that is booting lets us in."""
        if self.hardware.image.is_foreign:
            self._keep_trying_to_log_in()
        else:
            self.wait_for_console(_READY)
            self.ssh.connect(self.timeout_s)

    def wait_for_console(self, pattern: str) -> str:
        """Return the first text of this boot's console that matches a regular expression."""
        deadline = time.monotonic() + self.timeout_s
        while not (found := re.search(pattern, text := self._console_text())):
            _require_alive(text)
            if time.monotonic() > deadline:
                raise Error(f"the guest did not boot within {self.timeout_s:g} s")
            time.sleep(0.05)
        return found[0]

    def console_tail(self) -> str:
        """Return the end of the console log, for a message about a failure."""
        lines = (
            tail(_ESCAPES.sub("", self.console.read_bytes().decode(errors="replace")), 20)
            or "    (empty)"
        )
        return f"console of {self.hardware.name}:\n{lines}"

    def _console_text(self) -> str:
        text = self.console.read_bytes()[self._earlier_boots_bytes :].decode(errors="replace")
        return _ESCAPES.sub("", text)

    def _keep_trying_to_log_in(self) -> None:
        """A user's own image does not say when sshd is ready."""
        deadline = time.monotonic() + self.timeout_s
        while True:
            try:
                return self.ssh.connect(_LOGIN_S)
            except Error as error:
                _require_alive(self._console_text())
                if "Permission denied" in str(error):
                    deadline = min(deadline, time.monotonic() + _REFUSED_S)
                if time.monotonic() > deadline:
                    need = "the image must ask for DHCP, run sshd, and accept its `login`"
                    raise Error(f"{error}\n{need}") from None
                time.sleep(1)

    def _monitor(self, command: str) -> str:
        return virsh(self.uri, "qemu-monitor-command", self.hardware.name, "--hmp", command)


def _require_alive(console: str) -> None:
    if found := _GIVEN_UP.search(console):
        raise Error(f"the guest did not boot: {found[0]}")

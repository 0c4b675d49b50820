"""A running guest, as a scenario uses it."""

import re
import shlex
import subprocess
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.faults import Fault
from swtpm_timing.guests import domain, network
from swtpm_timing.guests.ssh import Ssh
from swtpm_timing.guests.virsh import virsh
from swtpm_timing.virt import live
from swtpm_timing.virt.connection import connect

TIMEOUT_S = 300.0

_READY = b"swtpm-timing: guest ready"  # from guest-ready.service
_PANIC = b"Kernel panic"
_LOGIN_S = 20


class Guest:
    """A VM that `machines` started. Nothing here waits for it longer than `timeout_s`."""

    def __init__(
        self, uri: str, hardware: domain.Hardware, folder: Path, timeout_s: float = TIMEOUT_S
    ) -> None:
        self.uri = uri
        self.hardware = hardware
        self.folder = folder  # on the host; goes with the VM
        self.console = folder / domain.CONSOLE
        self.timeout_s = timeout_s
        self.address: str | None = None  # on the link between guests
        self.trace: Path | None = None  # None on stock swtpm
        self._ports: dict[int, int] = {}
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
            self._monitor(f"hostfwd_add {network.HOST_NETDEV} tcp:127.0.0.1:0-:{guest_port:d}")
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
            live.change(vm, lambda settings: replace(settings, faults=faults))

    def power_on(self) -> None:
        """Start a machine that has run nothing yet, and wait for its boot."""
        virsh(self.uri, "resume", self.hardware.name)
        self.wait_for_boot()

    def reboot(self) -> None:
        """Reset the machine, TPM included, and wait for it. The link between guests stays down."""
        self.run("sync")
        self.ssh.close()
        boots = self.console.read_bytes().count(_READY)
        virsh(self.uri, "reset", self.hardware.name)
        self.wait_for_boot(boots + 1)

    def wait_for_boot(self, number: int = 1) -> None:
        deadline = time.monotonic() + self.timeout_s
        if self.hardware.image.is_foreign:
            self._wait_for_login(deadline)
            return
        while (console := self.console.read_bytes()).count(_READY) < number:
            if _PANIC in console:
                raise Error("the guest's kernel panicked")
            if time.monotonic() > deadline:
                raise Error(f"the guest did not boot within {self.timeout_s:g} s")
            time.sleep(0.1)
        self.ssh.connect(self.timeout_s)

    def console_tail(self) -> str:
        """Return the end of the console log, for a message about a failure."""
        lines = tail(self.console.read_bytes().decode(errors="replace"), 20) or "    (empty)"
        return f"console of {self.hardware.name}:\n{lines}"

    def _wait_for_login(self, deadline: float) -> None:
        """A user's own image does not say when it is ready, so keep trying to log in."""
        while True:
            try:
                self.ssh.connect(_LOGIN_S)
                break
            except Error as error:
                if "Permission denied" in str(error) or time.monotonic() > deadline:
                    need = "the image must boot by BIOS, ask for DHCP, and let root in with ssh_key"
                    raise Error(f"{error}\n{need}") from None
                time.sleep(1)
        self.run("timeout 120 systemctl is-system-running --wait || true")

    def _monitor(self, command: str) -> str:
        return virsh(self.uri, "qemu-monitor-command", self.hardware.name, "--hmp", command)

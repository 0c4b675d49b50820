"""KVM or TCG. /dev/kvm may open and still be far slower than emulation, so both boot firmware."""

import os
import time
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import InputError
from swtpm_timing.guests import cache, steps
from swtpm_timing.virt.lab import qemu_account

VARIABLE = "SWTPM_TIMING_ACCELERATOR"
QEMU = "qemu-system-x86_64"

_TCG_S = 30
_KVM_START_S = 0.5  # what making a VM may cost KVM, beyond TCG


def choose(progress: Progress) -> str:
    """Return "kvm" or "tcg". The answer is kept until the host reboots."""
    if chosen := os.environ.get(VARIABLE, "").lower():
        if chosen not in ("kvm", "tcg"):
            raise InputError(f"{VARIABLE} must be kvm or tcg, not {chosen!r}")
        return chosen
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "tcg"

    def probe(folder: Path) -> None:
        progress("Trying whether KVM works here")
        start = time.monotonic()
        boots("tcg", _TCG_S)
        within_s = 2 * (time.monotonic() - start) + _KVM_START_S
        (folder / "answer").write_text("kvm" if boots("kvm", within_s) else "tcg")

    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return (cache.entry("accelerator", [boot_id], probe, progress) / "answer").read_text()


def boots(accelerator: str, within_s: float) -> bool:
    """Say whether a machine with no disk gets as far as looking for one."""
    command = [
        *(*steps.KILLED_WITH_PARENT, QEMU, "-accel", accelerator, "-cpu", "max", "-m", "256"),
        *("-nodefaults", "-display", "none", "-machine", "graphics=off", "-serial", "stdio"),
        *("-no-reboot", "-boot", "reboot-timeout=0"),
    ]
    user = None if os.geteuid() else qemu_account()
    try:
        return "No bootable" in processes.run(command, timeout_s=within_s, user=user).stdout
    except processes.TimedOutError:
        return False

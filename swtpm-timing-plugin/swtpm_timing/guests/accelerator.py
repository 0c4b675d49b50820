"""KVM or TCG. /dev/kvm may open and still not run a guest, so a kernel is booted to find out."""

import os
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import InputError
from swtpm_timing.guests import cache, images, steps

VARIABLE = "SWTPM_TIMING_ACCELERATOR"
QEMU = "qemu-system-x86_64"

_PROBE_S = 8


def choose(kernel: Path, progress: Progress) -> str:
    """Return "kvm" or "tcg". The answer is kept until the host reboots.

    A user's own image has no `kernel` to try, so the base image's stands in.
    """
    if chosen := os.environ.get(VARIABLE, "").lower():
        if chosen not in ("kvm", "tcg"):
            raise InputError(f"{VARIABLE} must be kvm or tcg, not {chosen!r}")
        return chosen
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "tcg"

    def probe(folder: Path) -> None:
        tried = kernel if kernel.exists() else images.build(progress=progress).folder / "vmlinuz"
        progress(f"Trying whether KVM works here, for at most {_PROBE_S} s")
        (folder / "answer").write_text("kvm" if boots(tried, "kvm", _PROBE_S) else "tcg")

    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return (cache.entry("accelerator", [boot_id], probe, progress) / "answer").read_text()


def boots(kernel: Path, accelerator: str, within_s: float) -> bool:
    """Say whether a kernel with no disk gets as far as looking for one."""
    command: list[str | Path] = [
        *(*steps.KILLED_WITH_PARENT, QEMU, "-accel", accelerator, "-cpu", "max", "-m", "256"),
        *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", kernel, "-append", "console=ttyS0 quiet panic=-1"),
    ]
    try:
        return "Unable to mount root fs" in processes.run(command, timeout_s=within_s).stdout
    except processes.TimedOutError:
        return False

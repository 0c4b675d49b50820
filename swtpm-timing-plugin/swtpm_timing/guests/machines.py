"""Boots a guest once and saves it. Every run then restores that state, TPM and disk included."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing.errors import Error
from swtpm_timing.guests import Progress, accelerator, cache, domain, quiet, steps
from swtpm_timing.guests.guest import TIMEOUT_S, Guest
from swtpm_timing.guests.network import Link
from swtpm_timing.guests.virsh import virsh
from swtpm_timing.virt import status
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.lab import Lab

_MEMORY = "memory.save"
_EK_ISSUERS = ("issuercert.pem", "swtpm-localca-rootca-cert.pem")


@dataclass(frozen=True)
class Saved:
    """A guest at rest. `folder` holds its memory, and under `files` what a restore may change."""

    hardware: domain.Hardware
    accelerator: str
    folder: Path


def saved(
    lab: Lab, hardware: domain.Hardware, prepare: str = "", progress: Progress = quiet
) -> Saved:
    """Return a guest that booted on stock swtpm and ran the shell command `prepare`."""
    chosen = accelerator.choose(hardware.image.folder / "vmlinuz", progress)

    def make(folder: Path) -> None:
        progress(
            f"Booting {hardware.name} with TPM {hardware.tpm_version} on {chosen.upper()}, once"
        )
        with _scratch() as files:
            disk = hardware.image.folder / "disk.raw"
            overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b"]
            steps.run("Making the guest's disk", [*overlay, disk, files / domain.DISK], quiet)
            xml = domain.new(hardware, chosen)
            domain.place(xml, files, Link(), None)
            with _running(lab, hardware, xml, files, ["create"], TIMEOUT_S) as guest:
                with _explained(guest, "booting"):
                    guest.wait_for_boot()
                with _explained(guest, "preparing"):
                    guest.run(f"set -e; export TPM_VERSION={hardware.tpm_version}\n{prepare}")
                guest.ssh.close()
                virsh(lab.uri, "save", hardware.name, folder / _MEMORY)
            (folder / "files").mkdir()
            authority = lab.root / "var/lib/swtpm-localca"
            for path in (files / domain.DISK, *(authority / name for name in _EK_ISSUERS)):
                shutil.copy(path, folder / "files")

    template = [domain.TEMPLATE.read_text(), Link().qemu_arguments()]
    inputs = [hardware, hardware.image.digest, prepare, chosen, template, _stack_versions()]
    return Saved(hardware, chosen, cache.entry(f"vm-{hardware.name}", inputs, make, progress))


@contextmanager
def restored(
    lab: Lab,
    state: Saved,
    timing: Element | None = None,
    link: Link | None = None,
    timeout_s: float = TIMEOUT_S,
) -> Iterator[Guest]:
    """Run a copy of a saved guest, with a <tpm:timing> element or on stock swtpm.

    libvirt ties a saved state to its VM's name, so one lab runs one copy at a time.
    """
    link = link or Link()
    memory = state.folder / _MEMORY
    with _scratch() as files:
        shutil.copytree(state.folder / "files", files, dirs_exist_ok=True)
        files.chmod(0o700)
        xml = ElementTree.fromstring(virsh(lab.uri, "save-image-dumpxml", memory))
        domain.place(xml, files, link, timing)
        start = ["restore", str(memory), "--xml"]
        with _running(lab, state.hardware, xml, files, start, timeout_s) as guest:
            guest.address = link.address
            if timing is not None:
                guest.trace = _trace_of(lab, state.hardware.name)
            with _explained(guest, "restoring"):
                guest.ssh.connect(TIMEOUT_S)
                # The guest's clock stood still, and certificates are checked against it.
                wake = [f"date --set=@{time.time():.0f}", *link.guest_commands()]
                guest.ssh.run(" && ".join(wake), b"", TIMEOUT_S)
            yield guest


@contextmanager
def _running(
    lab: Lab,
    hardware: domain.Hardware,
    xml: Element,
    files: Path,
    start: list[str],
    timeout_s: float,
) -> Iterator[Guest]:
    if hardware.name in virsh(lab.uri, "list", "--all", "--name").splitlines():
        raise Error(f"the lab already has a VM named {hardware.name}: use another lab")
    (files / domain.CONSOLE).touch()
    ElementTree.ElementTree(xml).write(files / "domain.xml")
    try:
        virsh(lab.uri, *start, files / "domain.xml")
        guest = Guest(lab.uri, hardware, files, timeout_s)
        with closing(guest.ssh):
            yield guest
    finally:
        with suppress(Error):  # it was saved, or never started
            virsh(lab.uri, "destroy", hardware.name)


@contextmanager
def _explained(guest: Guest, step: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{step} {guest.hardware.name}: {error}\n{guest.last_words()}") from error


@contextmanager
def _scratch() -> Iterator[Path]:
    # Not $TMPDIR, which may be too long a path for ssh's socket.
    with tempfile.TemporaryDirectory(prefix="swtpm-guest-", dir="/tmp") as folder:
        yield Path(folder)


def _trace_of(lab: Lab, name: str) -> Path | None:
    with connect(lab.uri) as connection:
        return status.of(connection.lookupByName(name)).trace


def _stack_versions() -> list[bytes]:
    """A state that one version of these saved may not load in another."""
    programs = (accelerator.QEMU, "swtpm", "virsh")
    return [subprocess.check_output([program, "--version"]) for program in programs]

"""Boots a guest once and saves it. Every run then restores that state, TPM and disk included.

A guest whose boot is to be measured is shut down instead, and every run starts it from there.
"""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing._support import processes, requirements
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, cache, domain, images, steps
from swtpm_timing.guests.guest import TIMEOUT_S, Guest
from swtpm_timing.guests.network import Link
from swtpm_timing.guests.virsh import virsh
from swtpm_timing.options import Options
from swtpm_timing.plugin.counters import read as read_counters
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import Profile, store, temporary
from swtpm_timing.profiles.digests import persona_digest
from swtpm_timing.virt import layout, status
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.lab import Lab
from swtpm_timing.virt.layout import VmFiles

_MEMORY = "memory.save"
_DEFINITION, _TPM = "domain.xml", "tpm"
_EK_ISSUERS = ("issuercert.pem", "swtpm-localca-rootca-cert.pem")


@dataclass(frozen=True)
class Saved:
    """A saved guest. `folder` holds its memory, and under `files` what a restore may change.

    One that is powered off has its definition and its TPM's state in place of the memory.
    """

    hardware: domain.Hardware
    accelerator: str
    folder: Path

    @property
    def has_started(self) -> bool:
        return (self.folder / _MEMORY).exists() and not self.hardware.boot_loader


def saved(
    lab: Lab,
    hardware: domain.Hardware,
    prepare: str = "",
    progress: Progress = quiet,
    stdin: bytes = b"",
    persona_of: Profile | None = None,
    *,
    powered_off: bool = False,
    boot: Callable[[Guest], object] | None = Guest.power_on,
    timeout_s: float = TIMEOUT_S,
) -> Saved:
    """Return a guest that did `boot` on stock swtpm and ran the shell command `prepare` on `stdin`.

    A kernel asks what the TPM has only once, so one that is to meet a persona boots under it.
    One with a boot loader is there to have its boot measured, so it is saved before it starts.
    """
    chosen = accelerator.choose(hardware.image.folder / "vmlinuz", progress)
    boot = None if hardware.boot_loader else boot
    chip = persona_of if boot else None

    def make(folder: Path) -> None:
        verb = "Booting" if boot else "Making"
        progress(
            f"{verb} {hardware.name} with TPM {hardware.tpm_version} on {chosen.upper()}, once"
        )
        untimed = Settings(options=Options(mode="account"), persona=True)
        with (
            _scratch() as files,
            timing_in(lab, chip, untimed) if chip else nullcontext() as timing,
        ):
            xml = unbooted(hardware, chosen, files, timing)
            if powered_off:
                next(xml.iterfind("devices/tpm/backend")).set("persistent_state", "yes")
                ElementTree.ElementTree(xml).write(folder / _DEFINITION)
            with (
                _tpm_state(lab, xml) as tpm,
                running(lab.uri, hardware, xml, files, timeout_s) as guest,
            ):
                if boot:
                    with _explained(guest, "booting"):
                        boot(guest)
                    with _explained(guest, "preparing"):
                        _prepare(guest, prepare, stdin, powered_off)
                if powered_off:
                    shutil.copytree(tpm, folder / _TPM)
                else:
                    virsh(lab.uri, "save", hardware.name, folder / _MEMORY)
            (folder / "files").mkdir()
            authority = lab.root / "var/lib/swtpm-localca"
            own = (files / domain.DISK, *files.glob(domain.NVRAM))
            for path in (*own, *(authority / name for name in _EK_ISSUERS)):
                shutil.copy(path, folder / "files")

    template = [domain.TEMPLATE.read_text(), Link().qemu_arguments()]
    inputs = [hardware, hardware.image.digest, prepare, chosen, template, _stack_versions()]
    if hardware.boot_loader:
        requirements.require(requirements.UEFI)
        inputs.append(cache.file_digest(domain.OVMF))  # the saved memory holds the firmware
    if hardware.image.firmware in domain.FLASH:
        requirements.require(requirements.UEFI)
        inputs += map(cache.file_digest, domain.FLASH[hardware.image.firmware])
    if hardware.image.is_foreign:
        inputs.append(_fitted(Link(), hardware))
    if powered_off:
        inputs.append(("powered off", bool(boot)))
    if stdin:
        inputs.append(hashlib.sha256(stdin).hexdigest())
    if chip:
        inputs.append(persona_digest(store.persona_of(chip)))
    return Saved(hardware, chosen, cache.entry(f"vm-{hardware.name}", inputs, make, progress))


def _prepare(guest: Guest, command: str, stdin: bytes, then_power_off: bool) -> None:
    if guest.hardware.image.user:
        guest.run(f"set -e; export TPM_VERSION={guest.hardware.tpm_version}\n{command}", stdin)
    if then_power_off:
        guest.power_off()
    guest.ssh.close()


@contextmanager
def _tpm_state(lab: Lab, xml: Element, content: Path | None = None) -> Iterator[Path]:
    """Yield libvirt's folder for a VM's TPM. It is left behind after a guest has powered off."""
    folder = lab.root / "var/lib/libvirt/swtpm" / xml.findtext("uuid", "")
    try:
        if content and content.exists():
            layout.make_folder(folder.parent)
            shutil.copytree(content, folder)
            for path in folder.rglob("*"):
                shutil.chown(path, layout.swtpm_account(lab.root).pw_uid)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def timing_in(lab: Lab, profile: Profile, settings: Settings) -> Iterator[Element]:
    """Yield the element that gives a lab's VM a traced TPM, also if the profile is a file."""
    with temporary.installed(profile, lab.root) as name:
        yield metadata.element(replace(settings, profile=name, trace=True))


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
    link = _fitted(link or Link(), state.hardware)
    memory = next(state.folder.glob(_MEMORY), None)
    with _scratch() as files:
        shutil.copytree(state.folder / "files", files, dirs_exist_ok=True)
        files.chmod(0o700)
        _fill_esp(state.hardware, files)
        xml = ElementTree.fromstring(
            virsh(lab.uri, "save-image-dumpxml", memory)
            if memory
            else (state.folder / _DEFINITION).read_text()
        )
        domain.place(xml, files, link, timing)
        with (
            nullcontext() if memory else _tpm_state(lab, xml, state.folder / _TPM),
            running(lab.uri, state.hardware, xml, files, timeout_s, memory) as guest,
        ):
            guest.address = link.address
            if timing is not None:
                guest.trace = _trace_of(lab, state.hardware.name)
            if state.has_started:
                with _explained(guest, "restoring"):
                    guest.ssh.connect(TIMEOUT_S)
                    # The guest's clock stood still, and certificates are checked against it.
                    wake = [f"date --set=@{time.time():.0f}", *link.guest_commands()]
                    guest.ssh.run(" && ".join(wake), b"", TIMEOUT_S)
            counters = guest.trace and VmFiles.system(xml.findtext("uuid", ""), lab.root).status
            yield guest
            if counters and (found := read_counters(counters)) and found.trace_ended:
                cause = "raise trace_mib" if found.trace_ended == "limit" else "a write failed"
                raise Error(f"the trace of {state.hardware.name} ended before the run did: {cause}")


@contextmanager
def twin_without_tpm(guest: Guest) -> Iterator[Guest]:
    """Make a machine like a guest's, from the same image but with no TPM, ready to `power_on`."""
    hardware = replace(guest.hardware, name=f"{guest.hardware.name}-without-tpm")
    with _scratch() as files:
        xml = unbooted(
            hardware, accelerator.choose(hardware.image.folder / "vmlinuz", quiet), files
        )
        domain.remove_tpm(xml)
        with (
            running(guest.uri, hardware, xml, files, guest.timeout_s) as twin,
            _explained(twin, "running"),
        ):
            yield twin


def unbooted(
    hardware: domain.Hardware, chosen: str, files: Path, timing: Element | None = None
) -> Element:
    """Make the disks of a VM that has yet to boot, and describe it."""
    disk = hardware.image.folder / "disk.raw"
    overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b"]
    steps.run("Making the guest's disk", [*overlay, disk, files / domain.DISK], quiet)
    _fill_esp(hardware, files)
    if flash := domain.FLASH.get(hardware.image.firmware):
        own = hardware.image.folder / images.VARIABLES
        shutil.copyfile(own if own.exists() else flash[1], files / domain.NVRAM)
    xml = domain.new(hardware, chosen)
    domain.place(xml, files, _fitted(Link(), hardware), timing)
    return xml


def _fitted(link: Link, hardware: domain.Hardware) -> Link:
    """A user's own image runs alone."""
    return replace(link, has_card=not hardware.image.is_foreign)


def _fill_esp(hardware: domain.Hardware, files: Path) -> None:
    if hardware.boot_loader:
        default = files / domain.ESP / "EFI/BOOT/BOOTX64.EFI"
        default.parent.mkdir(parents=True)
        default.write_bytes(hardware.image.read(hardware.boot_loader))


@contextmanager
def running(
    uri: str,
    hardware: domain.Hardware,
    xml: Element,
    files: Path,
    timeout_s: float,
    memory: Path | None = None,
) -> Iterator[Guest]:
    """Restore a VM from saved `memory`, or else make it ready to `power_on`. End it afterwards."""
    start = ("restore", str(memory), "--xml") if memory else ("create", "--paused")
    if hardware.name in virsh(uri, "list", "--all", "--name").splitlines():
        raise Error(f"the lab already has a VM named {hardware.name}: use another lab")
    (files / domain.CONSOLE).touch()
    ElementTree.ElementTree(xml).write(files / "domain.xml")
    try:
        virsh(uri, *start, files / "domain.xml")
        guest = Guest(uri, hardware, files, timeout_s)
        with closing(guest.ssh):
            yield guest
    finally:
        with suppress(Error):  # it was saved, or never started
            virsh(uri, "destroy", hardware.name)


@contextmanager
def _explained(guest: Guest, step: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{step} {guest.hardware.name}: {error}\n{guest.console_tail()}") from error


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
    return [processes.output([program, "--version"]).encode() for program in programs]

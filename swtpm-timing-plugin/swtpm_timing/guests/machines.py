"""Boots a guest once and saves it. Every run then restores that state, TPM and disk included.

A guest whose boot is to be measured is shut down instead, and every run starts it from there.
"""

import hashlib
import os
import re
import shlex
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing._support import outfile, paths, processes, system
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, cache, domain, images, steps
from swtpm_timing.guests.domain import Link
from swtpm_timing.guests.guest import TIMEOUT_S, Guest, virsh
from swtpm_timing.launch import new_tpm
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile, store, toml_writer
from swtpm_timing.profiles.model import persona_digest
from swtpm_timing.virt import layout, metadata, status
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.lab import Lab
from swtpm_timing.virt.layout import VmFiles
from swtpm_timing.virt.status import read_counters as read_counters

_MEMORY = "memory.save"
_DEFINITION, _TPM = "domain.xml", "tpm"
_EK_ISSUERS = ("issuercert.pem", "swtpm-localca-rootca-cert.pem")
_LIST_PACKAGES = (
    f"{{ {shlex.join(images.DPKG_QUERY)} || rpm -qa --qf '%{{NAME}} %{{EVR}}\\n' || pacman -Q ||"
    r" apk info -v | sed -E 's/-([^-]*-r[0-9]+)$/ \1/'; } 2>/dev/null | sort"
)

MadeAs = tuple[Profile, Settings]
"""What a guest's TPM is made and first booted under, if not stock swtpm."""


def made_as(profile: Profile | None, settings: Settings) -> MadeAs | None:
    """A kernel asks what the TPM has only once, so one that is to meet a persona boots under it."""
    if not profile:
        return None
    has_persona, banks = bool(settings.persona_of(profile)), settings.options.pcr_banks
    untimed = Settings(options=Options(mode="account", persona=has_persona, pcr_banks=banks))
    return (profile, untimed) if has_persona or banks else None


@dataclass(frozen=True)
class Saved:
    """A saved guest. `folder` holds its memory, and under `files` what a restore may change.

    One that is powered off has its definition and its TPM's state in place of the memory.
    """

    hardware: domain.Hardware
    accelerator: str
    folder: Path

    @property
    def packages(self) -> str:
        """A line for each package in the guest, with its version. Empty if they are not known."""
        own = self.folder / images.PACKAGES
        return own.read_text() if own.exists() else self.hardware.image.text(images.PACKAGES)

    @property
    def has_started(self) -> bool:
        return (self.folder / _MEMORY).exists() and not self.hardware.boot_loader


def saved(
    lab: Lab,
    hardware: domain.Hardware,
    prepare: str = "",
    progress: Progress = quiet,
    stdin: bytes = b"",
    made_as: MadeAs | None = None,
    *,
    powered_off: bool = False,
    boot: Callable[[Guest], object] | None = Guest.power_on,
    timeout_s: float = TIMEOUT_S,
) -> Saved:
    """Return a guest that did `boot`, untimed, and ran the shell command `prepare` on `stdin`.

    One with a boot loader is there to have its boot measured, so it is saved before it starts.
    """
    chosen = accelerator.choose(progress)
    boot = None if hardware.boot_loader else boot

    def make(folder: Path) -> None:
        verb = "Booting" if boot else "Making"
        progress(
            f"{verb} {hardware.name} with TPM {hardware.tpm_version} on {chosen.upper()}, once"
        )
        with (
            folder_for(lab, hardware.image) as files,
            timing_in(lab, *made_as) if made_as else nullcontext() as timing,
        ):
            xml = unbooted(hardware, chosen, files, timing)
            if made_as and new_tpm.active_banks(made_as[1].persona_of(made_as[0]), made_as[1]):
                for backend in xml.iterfind("devices/tpm/backend[active_pcr_banks]"):
                    backend.remove(next(backend.iterfind("active_pcr_banks")))
            if powered_off:
                next(xml.iterfind("devices/tpm/backend")).set("persistent_state", "yes")
                ElementTree.ElementTree(xml).write(folder / _DEFINITION)
            with (
                _tpm_state(lab, xml) as tpm,
                running(lab, hardware, xml, files, timeout_s) as guest,
            ):
                if boot:
                    with _explained(guest, "booting"):
                        boot(guest)
                    with _explained(guest, "preparing"):
                        if hardware.image.is_foreign and hardware.image.user:
                            (folder / images.PACKAGES).write_text(guest.run(_LIST_PACKAGES))
                        _prepare(guest, prepare, stdin, powered_off)
                if powered_off:
                    shutil.copytree(tpm, folder / _TPM)
                else:
                    virsh(lab.uri, "save", hardware.name, folder / _MEMORY)
            (folder / images.BUILD).write_text(hardware.image.build)
            (folder / "files").mkdir()
            authority = layout.under(lab.root, layout.CERTIFICATE_AUTHORITY)
            own = (files / domain.DISK, *files.glob(domain.NVRAM))
            for path in (*own, *(authority / name for name in _EK_ISSUERS)):
                shutil.copy(path, folder / "files")
            for name in _EK_ISSUERS if made_as and made_as[1].options.persona else ():
                shutil.copy(paths.EK_CA, folder / "files" / name)

    template = [domain.TEMPLATE.read_text(), Link().qemu_arguments()]
    machine = {**vars(hardware), "image": None}
    inputs: list[object] = [
        machine,
        hardware.image.build,
        prepare,
        chosen,
        template,
        _stack_versions(),
    ]
    if hardware.boot_loader:
        system.require(system.UEFI)
        inputs.append(cache.file_digest(domain.OVMF))  # the saved memory holds the firmware
    if hardware.image.firmware in domain.FLASH:
        system.require(system.UEFI)
        inputs += map(cache.file_digest, domain.FLASH[hardware.image.firmware])
    if hardware.image.is_foreign:
        inputs.append(_fitted(Link(), hardware))
    if powered_off:
        inputs.append(("powered off", bool(boot)))
    if stdin:
        inputs.append(hashlib.sha256(stdin).hexdigest())
    if made_as:
        persona = made_as[1].persona_of(made_as[0])
        inputs += [persona and persona_digest(persona), made_as[1].options.pcr_banks]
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
    folder = layout.under(lab.root, layout.TPM_STATES) / xml.findtext("uuid", "")
    try:
        if content and content.exists():
            layout.make_folder(folder.parent.resolve())
            shutil.copytree(content, folder)
            for path in folder.rglob("*") if os.geteuid() == 0 else ():
                shutil.chown(path, layout.swtpm_account(lab.root).pw_uid)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def timing_in(lab: Lab, profile: Profile, settings: Settings) -> Iterator[Element]:
    """Yield the element that gives a lab's VM a traced TPM, also if the profile is a file."""
    with _installed_in(profile, lab.root) as name:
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
    with folder_for(lab, state.hardware.image) as files:
        for path in (state.folder / "files").iterdir():
            shutil.copy(path, files)
        _fill_esp(state.hardware, files)
        xml = ElementTree.fromstring(
            virsh(lab.uri, "save-image-dumpxml", memory)
            if memory
            else (state.folder / _DEFINITION).read_text()
        )
        domain.place(xml, files, link, timing)
        with (
            nullcontext() if memory else _tpm_state(lab, xml, state.folder / _TPM),
            running(lab, state.hardware, xml, files, timeout_s, memory) as guest,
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
    with folder_for(guest.lab, hardware.image) as files:
        xml = unbooted(hardware, accelerator.choose(quiet), files)
        domain.remove_tpm(xml)
        with (
            running(guest.lab, hardware, xml, files, guest.timeout_s) as twin,
            _explained(twin, "running"),
        ):
            yield twin


def unbooted(
    hardware: domain.Hardware, chosen: str, files: Path, timing: Element | None = None
) -> Element:
    """Make the disks of a VM that has yet to boot, in a `folder_for` it, and describe it."""
    size = (hardware.image.folder / "disk.raw").stat().st_size
    overlay = ["create", "-q", "-f", "qcow2", "-F", "raw", "-u", "-b", f"{domain.IMAGE}/disk.raw"]
    steps.qemu_img(*overlay, files / domain.DISK, str(size), writes=files / domain.DISK)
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
        layout.make_folder(default.parent)
        outfile.write(default, hardware.image.read(hardware.boot_loader), 0o644)


@contextmanager
def running(
    lab: Lab,
    hardware: domain.Hardware,
    xml: Element,
    files: Path,
    timeout_s: float,
    memory: Path | None = None,
) -> Iterator[Guest]:
    """Restore a VM from saved `memory`, or else make it ready to `power_on`. End it afterwards."""
    start = ("restore", str(memory), "--xml") if memory else ("create", "--paused")
    if hardware.name in virsh(lab.uri, "list", "--all", "--name").splitlines():
        raise Error(f"the lab already has a VM named {hardware.name}: use another lab")
    (files / domain.CONSOLE).touch()
    try:
        with lab.timing(xml):
            ElementTree.ElementTree(xml).write(files / "domain.xml")
            virsh(lab.uri, *start, files / "domain.xml")
        guest = Guest(lab, hardware, files, timeout_s)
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
        raise Error(f"{step} {guest.hardware.name}: {error}\n{guest.console_tail()}") from error


@contextmanager
def folder_for(lab: Lab, image: images.Image) -> Iterator[Path]:
    """Yield a folder for one run of a guest, through which QEMU also reaches its image."""
    # Not $TMPDIR, which may be too long a path for ssh's socket.
    with tempfile.TemporaryDirectory(prefix="swtpm-guest-", dir="/tmp") as folder:
        for path in filter(Path.exists, [image.folder / name for name in images.FOR_QEMU]):
            if not path.stat().st_mode & stat.S_IROTH:  # The cache around them is private.
                path.chmod(0o755 if path.is_dir() else 0o644)
        lab.share(Path(folder), image.folder, domain.IMAGE)
        yield Path(folder)


def _trace_of(lab: Lab, name: str) -> Path | None:
    with connect(lab.uri) as connection:
        return status.of(connection.lookupByName(name)).trace


def _stack_versions() -> list[bytes]:
    """A state that one version of these saved may not load in another."""
    programs = (accelerator.QEMU, "swtpm", "virsh")
    return [processes.output([program, "--version"]).encode() for program in programs]


@contextmanager
def _installed_in(profile: Profile, root: Path) -> Iterator[str]:
    """Yield a name under which the hook in the tree at `root` finds this very profile."""
    if store.is_installed(profile):
        yield profile.name
        return
    name = re.sub(r"[^A-Za-z0-9._+-]+", "-", profile.name)[:100].strip("._+-") or "profile"
    path = root / store.TEMPORARY.relative_to("/") / f"{name}.toml"
    toml_writer.write_whole(profile, path)
    try:
        yield name
    finally:
        path.unlink()
        shutil.rmtree(toml_writer.ancestors_folder(path), ignore_errors=True)

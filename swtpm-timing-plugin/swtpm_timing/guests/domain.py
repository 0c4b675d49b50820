"""The domain XML of a guest: what is fixed when it boots, and what each restore sets again."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing._support import paths
from swtpm_timing.guests.images import Image
from swtpm_timing.guests.network import Link

TEMPLATE = paths.DATA / "vm-images" / "domain.xml"
DISK = "disk.qcow2"
CONSOLE = "console.log"
ESP = "esp"  # a folder, which QEMU shows as a FAT disk
OVMF = Path("/usr/share/ovmf/OVMF.fd")

_QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"
ElementTree.register_namespace("qemu", _QEMU.strip("{}"))


@dataclass(frozen=True)
class Hardware:
    """What a guest boots with."""

    name: str
    image: Image
    tpm_version: str
    memory_mib: int = 256
    kernel_arguments: str = ""
    boot_loader: str = ""  # an EFI program in the image; without one, QEMU loads the kernel


def new(hardware: Hardware, accelerator: str) -> Element:
    """Describe a VM that has yet to boot."""
    domain = ElementTree.fromstring(TEMPLATE.read_bytes())
    if accelerator == "kvm":
        domain.set("type", "kvm")
        SubElement(domain, "cpu", mode="host-passthrough")
    for path, text in {
        "name": hardware.name,
        "uuid": uuid.uuid4(),
        "memory": hardware.memory_mib,
        "os/kernel": hardware.image.folder / "vmlinuz",
        "os/initrd": hardware.image.folder / "initrd.img",
        "os/cmdline": f"{domain.findtext('os/cmdline')} {hardware.kernel_arguments}".strip(),
    }.items():
        _child(domain, path).text = str(text)
    _child(domain, "devices/tpm/backend").set("version", hardware.tpm_version)
    if hardware.boot_loader:
        _boot_through_uefi(domain)
    elif hardware.image.is_foreign:
        _boot_from_disk(domain)
    return domain


def remove_tpm(domain: Element) -> None:
    _child(domain, "devices").remove(_child(domain, "devices/tpm"))


def place(domain: Element, folder: Path, link: Link, timing: Element | None) -> None:
    """Give a new or saved VM this run's files, link and <tpm:timing> element."""
    _child(domain, "devices/disk/source").set("file", str(folder / DISK))
    for source in domain.iterfind("devices/disk[@type='dir']/source"):
        source.set("dir", str(folder / ESP))
    for source in domain.iterfind("devices/*[@type='file']/source[@append]"):
        source.set("path", str(folder / CONSOLE))
    command_line = _child(domain, f"{_QEMU}commandline")
    command_line.clear()
    for argument in link.qemu_arguments():
        SubElement(command_line, f"{_QEMU}arg", value=argument)
    for booted_with in domain.findall("metadata"):
        domain.remove(booted_with)
    if timing is not None:
        SubElement(domain, "metadata").append(timing)


def _drop_kernel(domain: Element) -> None:
    system = _child(domain, "os")
    for name in ("kernel", "initrd", "cmdline"):
        system.remove(_child(system, name))


def _boot_from_disk(domain: Element) -> None:
    """Another distribution may need a newer CPU than QEMU's default, and its loader a screen."""
    _drop_kernel(domain)
    if domain.find("cpu") is None:
        SubElement(domain, "cpu", mode="maximum")
    SubElement(SubElement(_child(domain, "devices"), "video"), "model", type="vga")


def _boot_through_uefi(domain: Element) -> None:
    _drop_kernel(domain)
    SubElement(_child(domain, "os"), "loader", type="rom").text = str(OVMF)
    disk = SubElement(_child(domain, "devices"), "disk", type="dir", device="disk")
    SubElement(disk, "driver", name="qemu", type="fat")
    SubElement(disk, "source")
    SubElement(disk, "target", dev="vdb", bus="virtio")
    SubElement(disk, "readonly")
    SubElement(disk, "boot", order="1")
    # The firmware hashes the kernel once for each bank, and swtpm may activate four.
    for backend in domain.iterfind("devices/tpm/backend[@version='2.0']"):
        SubElement(SubElement(backend, "active_pcr_banks"), "sha256")


def _child(parent: Element, path: str) -> Element:
    return next(parent.iterfind(path))

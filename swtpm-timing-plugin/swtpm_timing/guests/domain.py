"""The domain XML of a guest: what is fixed when it boots, and what each restore sets again."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing._support import paths
from swtpm_timing.guests import images
from swtpm_timing.guests.images import Image
from swtpm_timing.guests.network import Link

TEMPLATE = paths.DATA / "vm-images" / "domain.xml"
DISK = "disk.qcow2"
CONSOLE = "console.log"
ESP = "esp"  # a folder, which QEMU shows as a FAT disk
OVMF = Path("/usr/share/ovmf/OVMF.fd")
NVRAM = "nvram.fd"
# For an image that boots itself: the firmware's code, and the variables that it starts with.
FLASH = {
    "uefi": (Path("/usr/share/OVMF/OVMF_CODE_4M.fd"), Path("/usr/share/OVMF/OVMF_VARS_4M.fd")),
    "secure-boot": (
        Path("/usr/share/OVMF/OVMF_CODE_4M.secboot.fd"),
        Path("/usr/share/OVMF/OVMF_VARS_4M.ms.fd"),
    ),
}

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
    elif hardware.image.firmware:
        _boot_from_disk(domain, hardware.image)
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
    for nvram in domain.iterfind("os/nvram"):
        nvram.text = str(folder / NVRAM)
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


def _boot_from_disk(domain: Element, image: Image) -> None:
    _drop_kernel(domain)
    devices = _child(domain, "devices")
    SubElement(_child(devices, "disk"), "boot", order="1")
    if image.firmware == "bios":
        SubElement(_child(domain, "os"), "bios", useserial="yes")
    else:
        _add_flash(domain, image.firmware)
    if image.is_foreign:
        # Another distribution may need a newer CPU than QEMU's default, and its loader a screen.
        if domain.find("cpu") is None:
            cpu = SubElement(domain, "cpu", mode="maximum")
            for slow_to_emulate in ("erms", "la57"):
                SubElement(cpu, "feature", policy="disable", name=slow_to_emulate)
        SubElement(SubElement(devices, "video"), "model", type="vga")
    if image.has(images.SEED):
        seed = SubElement(devices, "disk", type="file", device="disk")
        SubElement(seed, "driver", name="qemu", type="raw")
        SubElement(seed, "source", file=str(image.folder / images.SEED))
        SubElement(seed, "target", dev="vdb", bus="virtio")
        SubElement(seed, "readonly")
    if credentials := image.text(images.CREDENTIALS).splitlines():
        SubElement(_child(domain, "os"), "smbios", mode="sysinfo")
        strings = SubElement(SubElement(domain, "sysinfo", type="smbios"), "oemStrings")
        for credential in credentials:
            SubElement(strings, "entry").text = credential


def _add_flash(domain: Element, firmware: str) -> None:
    system = _child(domain, "os")
    _child(system, "type").set("machine", "q35")
    loader = SubElement(system, "loader", readonly="yes", type="pflash")
    loader.text = str(FLASH[firmware][0])
    SubElement(system, "nvram")
    if firmware == "secure-boot":
        loader.set("secure", "yes")
        SubElement(_child(domain, "features"), "smm", state="on")
    _use_one_bank(domain)


def _boot_through_uefi(domain: Element) -> None:
    _drop_kernel(domain)
    SubElement(_child(domain, "os"), "loader", type="rom").text = str(OVMF)
    disk = SubElement(_child(domain, "devices"), "disk", type="dir", device="disk")
    SubElement(disk, "driver", name="qemu", type="fat")
    SubElement(disk, "source")
    SubElement(disk, "target", dev="vdb", bus="virtio")
    SubElement(disk, "readonly")
    SubElement(disk, "boot", order="1")
    _use_one_bank(domain)


def _use_one_bank(domain: Element) -> None:
    """The firmware hashes the kernel once for each bank, and swtpm may activate four."""
    for backend in domain.iterfind("devices/tpm/backend[@version='2.0']"):
        SubElement(SubElement(backend, "active_pcr_banks"), "sha256")


def _child(parent: Element, path: str) -> Element:
    return next(parent.iterfind(path))

"""The domain XML of a guest: what is fixed when it boots, and what each restore sets again.

eth0 only takes connections that the host forwards to it. eth1 is on a link between the guests of
one run: a hub in the first guest's QEMU, with a wire (two UDP ports on 127.0.0.1) to each other.
"""

import socket
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing._support import paths
from swtpm_timing.guests import images
from swtpm_timing.guests.images import Image

HOST_NETDEV = "host"


TEMPLATE = paths.DATA / "vm-images" / "domain.xml"
DISK = "disk.qcow2"
CONSOLE = "console.log"
IMAGE = "image"  # the image's folder, wherever the cache is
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
class Link:
    """One guest's end of the link. The default is a link to nobody."""

    address: str | None = None
    addresses: Mapping[str, str] = field(default_factory=dict)  # of all guests, by name
    wires: Sequence[tuple[int, int]] = ()  # our port, their port
    has_card: bool = True  # A boot may wait for an address on every card, and eth1 gets none.

    def qemu_arguments(self) -> list[str]:
        arguments = [
            *("-netdev", f"user,id={HOST_NETDEV},restrict=on,ipv6=off"),
            *("-device", f"virtio-net-pci,netdev={HOST_NETDEV},addr=0x10,romfile="),
        ]
        if self.has_card:
            arguments += ["-netdev", "hubport,id=link,hubid=0"]
            arguments += ["-device", "virtio-net-pci,netdev=link,addr=0x11,romfile="]
        for ours, theirs in self.wires:
            ends = f"localaddr=127.0.0.1:{ours},udp=127.0.0.1:{theirs}"
            arguments += ["-netdev", f"socket,id=wire{ours},{ends}"]
            arguments += ["-netdev", f"hubport,id=port{ours},hubid=0,netdev=wire{ours}"]
        return arguments

    def guest_commands(self) -> list[str]:
        if self.address is None:
            return []
        mac = "52:54:" + socket.inet_aton(self.address).hex(":")
        return [
            f"ip link set eth1 address {mac} up",
            f"ip address add {self.address}/24 dev eth1",
            *(f"echo {address} {name} >>/etc/hosts" for name, address in self.addresses.items()),
        ]


def links(names: Sequence[str]) -> dict[str, Link]:
    """Join guests. The first is 10.0.3.1, the second 10.0.3.2, and each knows all by name."""
    if len(names) == 1:
        return {names[0]: Link()}
    addresses = {name: f"10.0.3.{number}" for number, name in enumerate(names, 1)}
    ports = _free_udp_ports(2 * len(names[1:]))
    from_hub = list(zip(ports[::2], ports[1::2], strict=True))
    wires = [from_hub, *([(theirs, ours)] for ours, theirs in from_hub)]
    return {
        name: Link(addresses[name], addresses, own) for name, own in zip(names, wires, strict=True)
    }


def _free_udp_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(count)]
        for one in held:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in held]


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
    disks = (DISK, f"{IMAGE}/{images.SEED}")
    for disk, name in zip(domain.iterfind("devices/disk[@type='file']"), disks, strict=False):
        _child(disk, "source").set("file", str(folder / name))
        disk[:] = [part for part in disk if part.tag != "backingStore"]
    for source in domain.iterfind("devices/disk[@type='dir']/source"):
        source.set("dir", str(folder / ESP))
    for source in domain.iterfind("devices/*[@type='file']/source[@append]"):
        source.set("path", str(folder / CONSOLE))
    files = {"nvram": NVRAM, "kernel": f"{IMAGE}/vmlinuz", "initrd": f"{IMAGE}/initrd.img"}
    for part in domain.iterfind("os/*"):
        if part.tag in files:
            part.text = str(folder / files[part.tag])
    command_line = _child(domain, f"{_QEMU}commandline")
    command_line.clear()
    for argument in link.qemu_arguments():
        SubElement(command_line, f"{_QEMU}arg", value=argument)
    domain[:] = [part for part in domain if part.tag not in ("metadata", "seclabel")]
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
        SubElement(seed, "source")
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

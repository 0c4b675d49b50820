"""What a good boot measures, computed from the firmware's file and from the image as it was built.

Nothing here comes from a running guest.
"""

import lzma
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from swtpm_timing import attestation
from swtpm_timing.errors import Error
from swtpm_timing.guests import domain

_FOLDER = "/boot/measured"  # where the role measured_boot puts its files
_LZMA_SECTION = uuid.UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le


@dataclass(frozen=True)
class Stage:
    """One measurement before Linux starts. Without a `digest` it may be anything."""

    name: str
    digest: bytes | None


@dataclass(frozen=True)
class KnownGood:
    stages: Mapping[int, Sequence[Stage]]  # by PCR, in order
    files: Mapping[str, set[bytes]]  # SHA-256 by path; the initrd and the disk may share a path


def of(hardware: domain.Hardware) -> KnownGood:
    image, version = hardware.image, hardware.tpm_version

    def stage(name: str, measured: bytes) -> Stage:
        return Stage(name, attestation.digest(version, measured))

    separator = stage("separator", bytes(4))
    # With a TPM 1.2, OVMF puts this in PCR 5.
    calling = [stage("boot option", b"Calling EFI Application from Boot Option")]
    command_line = image.read(f"{_FOLDER}/command-line")
    stages = {
        0: [
            stage("firmware version", bytes(2)),
            Stage("root of trust", None),  # it is running, and has changed its own variables
            stage("firmware", _dxe_volume(domain.OVMF.read_bytes())),
            separator,
        ],
        2: [separator],  # so no option ROM ran
        4: [
            *(calling if version == "2.0" else []),
            separator,
            stage("boot loader", _authenticode_bytes(image.read(hardware.boot_loader))),
        ],
        8: [stage("kernel command line", command_line.removesuffix(b"\n"))],
        9: [
            stage(f"{_FOLDER}/command-line", command_line),  # GRUB finds its disk by this file
            stage("kernel", (image.folder / "vmlinuz").read_bytes()),
            stage("initrd", (image.folder / "initrd.img").read_bytes()),
        ],
    }
    files = defaultdict(set)
    for line in image.read(f"{_FOLDER}/known-good").split(b"\0")[:-1]:
        digest, _, path = line.decode(errors="surrogateescape").partition("  ")
        files[path].add(bytes.fromhex(digest))
    return KnownGood(stages, dict(files))


def _dxe_volume(firmware: bytes) -> bytes:
    """Return the part of OVMF that its root of trust unpacks, measures and then runs."""
    try:
        packed = firmware[firmware.index(_LZMA_SECTION) + 20 :]
        rest = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(packed)
        for _ in ("PEI", "DXE"):
            start = rest.index(b"_FVH") - 40
            end = start + _number(rest, start + 32, 8)
            volume, rest = rest[start:end], rest[end:]
    except (ValueError, lzma.LZMAError):
        raise Error(f"{domain.OVMF} has no PEI and DXE volumes packed with LZMA") from None
    return volume


def _authenticode_bytes(program: bytes) -> bytes:
    """Return what UEFI hashes of an unsigned PE32+ program whose sections follow without gaps."""
    optional_header = _number(program, 0x3C, 4) + 24
    checksum, certificates = optional_header + 64, optional_header + 144
    return program[:checksum] + program[checksum + 4 : certificates] + program[certificates + 8 :]


def _number(data: bytes, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")

"""Looks into a user's disk image, for the mistakes that can be seen without booting it."""

import hashlib
import json
import os
import struct
import tempfile
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import InputError
from swtpm_timing.guests import cache

_FORMATS = ("qcow2", "raw")
_HEAD_BYTES = 64 << 10
_BOOT_CODE, _MBR_TYPES, _SIGNATURE = slice(0, 440), slice(450, 510, 16), slice(510, 512)
_MBR_ESP = 0xEF
_GPT_ESP = uuid.UUID("c12a7328-f81f-11d2-ba4b-00a0c93ec93b").bytes_le
_GPT_ENTRIES = slice(1024, 1024 + 128 * 128)


@dataclass(frozen=True)
class Disk:
    """`files` are the image and then its backing files."""

    files: tuple[Path, ...]
    format: str
    has_boot_code: bool
    has_esp: bool

    @property
    def path(self) -> Path:
        return self.files[0]

    @cached_property
    def digest(self) -> str:
        own, *backing = map(cache.file_digest, self.files)
        return hashlib.sha256(" ".join([own, *backing]).encode()).hexdigest() if backing else own


def inspect(path: Path) -> Disk:
    chain = [_describe(path, None)]
    while backing := chain[-1].get("full-backing-filename"):
        if not Path(backing).is_file():
            raise InputError(f"{path} needs the backing file {backing}, which is not there")
        if any(Path(backing).samefile(one["filename"]) for one in chain):
            raise InputError(f"the backing files of {path} form a loop")
        chain.append(_describe(Path(backing), chain[-1].get("backing-filename-format")))
    head = _head(path, chain[0]["format"])
    if head[_SIGNATURE] != b"\x55\xaa":
        raise InputError(
            f"{path} is not a qcow2 image or a raw one that can boot: it has no partition table."
            " If it is compressed, unpack it"
        )
    types = (entry for (entry,) in struct.iter_unpack("16s112x", head[_GPT_ENTRIES]))
    return Disk(
        files=tuple(Path(os.path.normpath(one["filename"])) for one in chain),
        format=chain[0]["format"],
        has_boot_code=any(head[_BOOT_CODE]),
        has_esp=_MBR_ESP in head[_MBR_TYPES] or _GPT_ESP in types,
    )


def _describe(path: Path, known_format: str | None) -> dict[str, str]:
    flags = ["-f", known_format] if known_format else []
    facts = json.loads(_qemu_img(path, "info", "--output=json", *flags, str(path)))
    if facts["format"] not in _FORMATS:
        raise InputError(
            f"{path} is in the format {facts['format']}: use `qemu-img convert -O qcow2`"
        )
    if facts.get("encrypted") or "data-file" in facts.get("format-specific", {}).get("data", {}):
        raise InputError(f"{path} is encrypted or has a data file: copy it with `qemu-img convert`")
    return dict(facts)


def _head(path: Path, its_format: str) -> bytes:
    with tempfile.NamedTemporaryFile() as copy:
        part = [f"bs={_HEAD_BYTES}", "count=1", f"if={path}", f"of={copy.name}"]
        _qemu_img(path, "dd", "-f", its_format, *part)
        return copy.read().ljust(_HEAD_BYTES, b"\0")


def _qemu_img(path: Path, *arguments: str) -> str:
    done = processes.run(["qemu-img", *arguments])
    if done.returncode:
        raise InputError(f"{path} cannot be read, or a VM is using it:\n{tail(done.stderr)}")
    return done.stdout

"""A user's own qcow2 image. It boots itself, and lets root in by ssh."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import InputError
from swtpm_timing.guests import cache, images, steps

_MAGIC = b"QFI\xfb"
_BACKING_FILE_OFFSET = slice(8, 16)


@dataclass(frozen=True)
class Disk:
    path: Path
    ssh_key: Path
    digest: str

    @classmethod
    def of(cls, path: Path, ssh_key: Path) -> "Disk":
        with path.open("rb") as file:
            header = file.read(16)
        if not header.startswith(_MAGIC):
            raise InputError(f"{path} is not a qcow2 image: use `qemu-img convert -O qcow2`")
        if any(header[_BACKING_FILE_OFFSET]):  # the digest would not cover it
            raise InputError(f"{path} has a backing file: flatten it with `qemu-img convert`")
        return cls(path, ssh_key, cache.file_digest(path))


def adopt(disk: Disk, progress: Progress) -> images.Image:
    """Return an image made of a copy of the disk. The user's file is never written."""

    def make(folder: Path) -> None:
        convert = ["qemu-img", "convert", "-f", "qcow2", "-O", "raw"]
        steps.run(f"Copying {disk.path.name}", [*convert, disk.path, folder / "disk.raw"], progress)
        shutil.copyfile(disk.ssh_key, folder / "id_ed25519")  # ssh goes by content, not by name
        (folder / "id_ed25519").chmod(0o600)
        (folder / "digest").write_text(disk.digest)
        (folder / images.FOREIGN).touch()
        # Only to find out whether KVM works.
        shutil.copy(images.build(progress=progress).folder / "vmlinuz", folder)

    inputs = [disk.digest, cache.file_digest(disk.ssh_key)]
    return images.Image(cache.entry("foreign", inputs, make, progress))

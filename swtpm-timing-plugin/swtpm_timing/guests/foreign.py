"""A user's own image. It boots itself, and is never written."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support.messages import Progress
from swtpm_timing.guests import cache, images, steps
from swtpm_timing.guests.disks import Disk
from swtpm_timing.guests.logins import Login


@dataclass(frozen=True)
class OwnImage:
    """`firmware` is as `images.FIRMWARE` has it. `variables` is a store of UEFI's variables."""

    disk: Disk
    login: Login
    firmware: str
    variables: Path | None = None

    @property
    def settings(self) -> list[object]:
        """What decides a run beside the disk. Empty for the only settings of the first release."""
        variables = self.variables and cache.file_digest(self.variables)
        values: list[object] = [self.firmware, variables, self.login.method, self.login.user]
        return [] if values == ["bios", None, "ssh", "root"] else values


def adopt(own: OwnImage, progress: Progress) -> images.Image:
    """Return an image made of a copy of the disk."""
    disk, key = own.disk, own.login.key

    def copy(folder: Path) -> None:
        convert = ["qemu-img", "convert", "-f", disk.format, "-O", "raw"]
        steps.run(f"Copying {disk.path.name}", [*convert, disk.path, folder / "disk.raw"], progress)

    def make(folder: Path) -> None:
        flat = cache.entry("disk", [disk.digest], copy, progress)
        (folder / "disk.raw").hardlink_to(flat / "disk.raw")
        (folder / "digest").write_text(disk.digest)
        (folder / images.FOREIGN).touch()
        (folder / images.FIRMWARE).write_text(own.firmware)
        if own.variables:
            shutil.copyfile(own.variables, folder / images.VARIABLES)
        own.login.write_into(folder)

    inputs = [disk.digest, key and cache.file_digest(key), *own.settings]
    return images.Image(cache.entry("foreign", inputs, make, progress))

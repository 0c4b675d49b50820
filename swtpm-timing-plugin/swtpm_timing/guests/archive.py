"""The built guests of a cache as one file, with their saved states, for another cache."""

import re
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from swtpm_timing._support import outfile, processes
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import cache, images

_MARKER = "swtpm-timing-guests-1"  # the format and its version
_ENTRY = re.compile(r"(image|vm)-(.+-)?[0-9a-f]{16}")
_TAR = ("tar", "--zstd", "--sparse")


def export(path: Path, only: Sequence[images.Image] = ()) -> list[str]:
    """Write the file, and return the names of its entries. Users' own images stay out."""
    found = [one for one in sorted(cache.entries().iterdir()) if _ENTRY.fullmatch(one.name)]
    builds = {one.name: images.Image(one).text(images.BUILD) for one in found}
    ours = {build for name, build in builds.items() if build and name.startswith("image")}
    ours = {image.build for image in only} or ours
    if not (names := [name for name, build in builds.items() if build in ours]):
        raise InputError("no guest is built yet: run a study, or `swtpm-timing image build`")
    (cache.entries() / _MARKER).touch()
    with outfile.replacing(path, private=True) as file:
        target = f"/proc/{Path('/proc/self').readlink()}/fd/{file.fileno()}"
        # Only files: a folder is touched whenever it is used, and tar would fail on that.
        files = (one for name in names for one in (cache.entries() / name).rglob("*"))
        members = sorted(str(one.relative_to(cache.entries())) for one in files if one.is_file())
        command = [*_TAR, "-C", str(cache.entries()), "-cf", target, "--", _MARKER, *members]
        processes.output(command)
    return names


def import_(path: Path) -> list[str]:
    """Add a file's entries to the cache, and return their names. Those that it has are kept."""
    with tempfile.TemporaryDirectory(dir=cache.entries()) as name:
        folder = Path(name)
        try:
            command = [*_TAR, "--no-same-owner", "-C", name, "-xf", str(path.absolute())]
            processes.output(command)
        except Error as error:
            raise InputError(f"{path} is damaged, or is not from `image export`: {error}") from None
        names = sorted(one.name for one in folder.iterdir() if one.name != _MARKER)
        kinds = {stat.S_IFMT(one.lstat().st_mode) for one in folder.rglob("*")}
        is_ours = (folder / _MARKER).exists() and all(map(_ENTRY.fullmatch, names))
        if not is_ours or kinds - {stat.S_IFREG, stat.S_IFDIR}:
            raise InputError(f"{path} is not from this release's `image export`")
        for entry in names:
            if not (place := cache.entries() / entry).exists():
                (folder / entry).rename(place)
            Path(f"{place}.lock").touch()
            place.touch()
    return names

"""Reads the description of a user's own application, and gathers its files."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml

from swtpm_timing._support.textfile import read_text
from swtpm_timing._support.tomlfile import Table
from swtpm_timing.guests import cache, images
from swtpm_timing.guests.domain import Hardware
from swtpm_timing.scenarios import application
from swtpm_timing.scenarios.application import Application
from swtpm_timing.scenarios.boot.readiness import KINDS, Ready
from swtpm_timing.scenarios.definition import GuestPlan, read_base, read_memory_mib, read_packages
from swtpm_timing.studies import own_images
from swtpm_timing.studies.store import MANIFEST

GUEST_KEYS = (
    *("files", "packages", "playbook", "prepare"),
    *("base", "memory_mib", "kernel_arguments", *own_images.KEYS),
)
STUDY_KEYS = ("vm", "keep_output", "keep_files", *GUEST_KEYS)
MAX_FILES = 20_000
MAX_BYTES = 256 << 20

_FOREIGN_MEMORY_MIB = 1024
_SKIPPED = (".git", "__pycache__")


class Sources:
    """The files that a study file names, by paths from its folder. `used` remembers them all."""

    def __init__(self, origin: Path) -> None:
        self.origin = Path(os.path.normpath(origin.absolute()))
        self.folder = self.origin.parent
        self.used: set[Path] = set()

    def path(self, table: Table, key: str, name: str) -> Path:
        path = Path(os.path.normpath(self.folder / name))
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            raise table.error(key, f"there is no {path}")
        return path

    def file(self, table: Table, key: str) -> Path:
        path = self.path(table, key, table.text(key))
        if not path.is_file():
            raise table.error(key, f"{path} is not a file")
        self.used.add(path)
        return path

    def under(self, table: Table, key: str, root: Path) -> list[Path]:
        """Return a file, or those in a folder: all but git's, Python's caches, and results."""
        files, size = [], 0
        for path in _walk(root):
            files.append(path)
            size += path.stat().st_size
            if len(files) > MAX_FILES or size > MAX_BYTES:
                limit = f"{MAX_FILES} files or {MAX_BYTES >> 20} MiB"
                raise table.error(key, f"{root} holds more than {limit}: name less")
        self.used.update(files)
        return files


def read(table: Table, sources: Sources, command: str) -> Application:
    """Make an application of a command and whichever of `GUEST_KEYS` the table has."""
    in_vm = table.flag("vm", default=True)
    for key in () if in_vm else GUEST_KEYS:
        if key in table and key not in ("files", "prepare"):
            raise table.error(key, "is for a VM, and cannot go with vm = false")
    disk = own_images.read(table, partial(sources.file, table), "boot" in table)
    if disk:
        sources.used.update(disk.disk.files)
        for key in ("command", "prepare", "files") if disk.login.method == "none" else ():
            if key in table:
                raise table.error(key, 'needs a way in, and login is "none"')
    memory_mib = read_memory_mib(table, _FOREIGN_MEMORY_MIB if disk else Hardware.memory_mib)
    archive = application.pack(_files(table, sources))
    prepare = table.optional_text("prepare")
    guest = GuestPlan(
        memory_mib=memory_mib,
        kernel_arguments=table.optional_text("kernel_arguments") or "",
        prepare=f"{application.UNPACK}\n{prepare}" if prepare and in_vm else prepare or "",
        prepare_stdin=archive if prepare else b"",
    )
    layer = _layer(table, sources)
    return Application(
        name=application.NAME,
        folder=sources.folder,
        summary="",
        tpm_versions=("2.0", "1.2") if in_vm else ("2.0",),
        packages=tuple(layer.packages),
        guests={"guest": guest},
        parameters={},
        command=command,
        archive=archive,
        own_layer=layer,
        own_image=disk,
        in_vm=in_vm,
        keeps_output=table.flag("keep_output", default=False),
        kept_files=_kept_files(table),
    )


def boots(table: Table, own: Application) -> dict[str, Application]:
    """Return the application for its "first" boot, a "later" one, or each, as `boot` asks."""
    where, guest = table.table("boot"), own.guests["guest"]
    where.allow_only((*KINDS, "which"))
    if not own.in_vm:
        raise table.error("boot", "is for a VM, and cannot go with vm = false")
    kinds = [kind for kind in KINDS if kind in where]
    if kinds[1:]:
        raise where.error(kinds[1], f"cannot go with {kinds[0]}: a boot ends in one way")
    ready = Ready(kinds[0], where.text(kinds[0])) if kinds else Ready()
    if own.own_image and own.own_image.login.method == "none" and ready.kind != "console":
        raise where.error("console", 'missing; with login = "none", only the console can be seen')
    plans = {
        "first": replace(guest, powered_off=True, boot=None),
        "later": replace(guest, powered_off=True, boot=ready.boot),
    }
    which = [one.lower() for one in where.texts("which")] or [*plans][bool(guest.prepare) :]
    if not plans.keys() >= set(which):
        raise where.error("which", 'must be "first", "later" or both')
    if guest.prepare and "first" in which:
        raise where.error("which", "`prepare` runs in the first boot, so only a later one is left")
    return {
        one: replace(own, ready=ready, tpm_versions=("2.0",), guests={"guest": plans[one]})
        for one in which
    }


def _kept_files(table: Table) -> tuple[str, ...]:
    names = table.texts("keep_files")
    if len({Path(name).name for name in names} - {""}) < len(names):
        raise table.error("keep_files", "each must name a file, and no two may have one last name")
    return tuple(names)


def _files(table: Table, sources: Sources) -> dict[str, Path]:
    """Name each file as the guest will. What lies outside the folder goes by its last name."""
    files: dict[str, Path] = {}
    for name in table.texts("files"):
        root = sources.path(table, "files", name)
        base = sources.folder if root.is_relative_to(sources.folder) else root.parent
        for path in sources.under(table, "files", root):
            if path == sources.origin != root:
                continue
            inside = str(path.relative_to(base))
            if files.setdefault(inside, path) != path:
                raise table.error("files", f"{files[inside]} and {path} would both be {inside}")
    return files


def _layer(table: Table, sources: Sources) -> images.Layer:
    packages = read_packages(table)
    if "playbook" not in table:
        return images.Layer(application.NAME, packages, base=read_base(table))
    playbook = sources.file(table, "playbook")
    _check_playbook(table, playbook)
    inputs = [
        (str(path.relative_to(playbook.parent)), cache.file_digest(path))
        for path in sources.under(table, "playbook", playbook.parent)
        if path != sources.origin
    ]
    return images.Layer(application.NAME, packages, playbook, inputs, read_base(table))


def _check_playbook(table: Table, playbook: Path) -> None:
    try:
        plays = yaml.compose(read_text(playbook), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise table.error("playbook", f"{playbook} is not valid YAML: {cause}") from None
    if not isinstance(plays, yaml.SequenceNode):
        raise table.error("playbook", f"{playbook} is not a list of plays")


def _walk(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not ((path / MANIFEST).exists() and (path / "cells").is_dir()):
        for child in sorted(path.iterdir()):
            if child.name not in _SKIPPED and not (child.is_symlink() and child.is_dir()):
                yield from _walk(child)

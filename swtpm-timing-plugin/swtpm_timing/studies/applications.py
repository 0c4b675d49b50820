"""Reads the description of a user's own application, and gathers its files."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml

from swtpm_timing._support import system
from swtpm_timing._support.formats import Table, read_text
from swtpm_timing.guests import cache, domain, images, own_images
from swtpm_timing.guests.domain import Hardware
from swtpm_timing.guests.own_images import Login, OwnImage
from swtpm_timing.scenarios import application
from swtpm_timing.scenarios.application import Application
from swtpm_timing.scenarios.boot_log import KINDS, Ready
from swtpm_timing.scenarios.definition import GuestPlan, read_base, read_memory_mib, read_packages
from swtpm_timing.studies.store import MANIFEST

_IMAGE_KEYS = ("image", "firmware", "secure_boot", "uefi_variables", "login", "user", "ssh_key")

_USER = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")


GUEST_KEYS = (
    *("files", "packages", "playbook", "prepare"),
    *("base", "memory_mib", "kernel_arguments", *_IMAGE_KEYS),
)
STUDY_KEYS = ("vm", "keep_output", "keep_files", *GUEST_KEYS)
MAX_FILES = 20_000
MAX_BYTES = 256 << 20

_FOREIGN_MEMORY_MIB = 1024
_SKIPPED = (".git", "__pycache__")


def _own_image(table: Table, file: Callable[[str], Path], is_boot: bool) -> OwnImage | None:
    """`file` returns the file that a key names."""
    if "image" not in table:
        for key in _IMAGE_KEYS:
            if key in table:
                raise table.error(key, "belongs to an `image`, and there is none")
        return None
    for key in ("base", "packages", "playbook", "kernel_arguments"):
        if key in table:
            raise table.error(key, "cannot go with `image`, which is booted as it is")
    system.require(system.GUESTS)
    path = file("image")
    with table.blamed("image"):
        disk = own_images.inspect_disk(path)
    firmware = _firmware(table, disk, is_boot)
    variables = file("uefi_variables") if "uefi_variables" in table else None
    if firmware != "bios":
        system.require(system.UEFI)
    if variables and variables.stat().st_size != domain.FLASH[firmware][1].stat().st_size:
        raise table.error("uefi_variables", f"must be a store like {domain.FLASH[firmware][1]}")
    return OwnImage(disk, _login(table, file), firmware, variables)


def _firmware(table: Table, disk: own_images.Disk, is_boot: bool) -> str:
    """Of an image that has both, UEFI measures the boot, and BIOS is quicker to get past it."""
    is_secure = table.flag("secure_boot", default=False)
    needs_uefi = is_secure or "uefi_variables" in table
    if "firmware" in table:
        firmware = table.choice("firmware", ("bios", "uefi"))
    else:
        prefers_uefi = disk.has_esp and (is_boot or not disk.has_boot_code)
        firmware = "uefi" if needs_uefi or prefers_uefi else "bios"
    if firmware == "bios" and needs_uefi:
        raise table.error("firmware", "must be uefi, for secure_boot and uefi_variables")
    if not (disk.has_esp if firmware == "uefi" else disk.has_boot_code):
        lack = "EFI system partition" if firmware == "uefi" else "boot code in its first sector"
        raise table.error(
            "image", f"{disk.path} has no {lack}, so {firmware.upper()} cannot boot it"
        )
    return "secure-boot" if is_secure else firmware


def _login(table: Table, file: Callable[[str], Path]) -> Login:
    usual = "ssh" if "ssh_key" in table or "user" in table else "cloud-init"
    method = table.choice("login", own_images.LOGIN_METHODS) if "login" in table else usual
    if method != "ssh":
        for key in ("user", "ssh_key"):
            if key in table:
                raise table.error(key, f'cannot go with login = "{method}"')
        system.require(system.SEED if method == "cloud-init" else ())
        return Login(method)
    user, key_file = table.optional_text("user") or "root", file("ssh_key")
    if not _USER.fullmatch(user):
        raise table.error("user", f"{user!r} is not the name of an account")
    with table.blamed("ssh_key"):
        own_images.check_key(key_file)
    return Login(method, user, key_file)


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
                raise table.error(key, f"{root} holds more than {limit}: list fewer")
        self.used.update(files)
        return files


def read(table: Table, sources: Sources, command: str) -> Application:
    """Make an application of a command and whichever of `GUEST_KEYS` the table has."""
    in_vm = table.flag("vm", default=True)
    for key in () if in_vm else GUEST_KEYS:
        if key in table and key not in ("files", "prepare"):
            raise table.error(key, "is for a VM, and cannot go with vm = false")
    disk = _own_image(table, partial(sources.file, table), "boot" in table)
    if disk:
        sources.used.update(disk.disk.files)
        for key in ("command", "prepare", "files") if disk.login.method == "none" else ():
            if key in table:
                raise table.error(key, 'requires a login, and login is "none"')
    memory_mib = read_memory_mib(table, _FOREIGN_MEMORY_MIB if disk else Hardware.memory_mib)
    archive = application.pack(_files(table, sources))
    prepare = table.optional_text("prepare")
    guest = GuestPlan(
        memory_mib=memory_mib,
        kernel_arguments=table.optional_text("kernel_arguments") or "",
        prepare=f"{application.UNPACK}\n{prepare}" if prepare and in_vm else prepare or "",
        prepare_stdin=archive if prepare else b"",
    )
    return Application(
        tpm_versions=("2.0", "1.2") if in_vm else ("2.0",),
        guests={"guest": guest},
        command=command,
        archive=archive,
        layer=_layer(table, sources),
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
        raise where.error(kinds[1], f"cannot go with {kinds[0]}: give only one end of the boot")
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
        raise table.error(
            "keep_files", "each must name a file, and no two may have the same base name"
        )
    return tuple(names)


def _files(table: Table, sources: Sources) -> dict[str, Path]:
    """Name each file as the guest will. What lies outside the folder gets its base name."""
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

"""Reads the keys of a study that describe a user's own image."""

import re
from collections.abc import Callable
from pathlib import Path

from swtpm_timing._support import requirements
from swtpm_timing._support.tomlfile import Table
from swtpm_timing.guests import disks, domain, logins
from swtpm_timing.guests.foreign import OwnImage
from swtpm_timing.guests.logins import Login

KEYS = ("image", "firmware", "secure_boot", "uefi_variables", "login", "user", "ssh_key")

_USER = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")


def read(table: Table, file: Callable[[str], Path], is_boot: bool) -> OwnImage | None:
    """`file` returns the file that a key names."""
    if "image" not in table:
        for key in KEYS:
            if key in table:
                raise table.error(key, "belongs to an `image`, and there is none")
        return None
    for key in ("base", "packages", "playbook", "kernel_arguments"):
        if key in table:
            raise table.error(key, "cannot go with `image`, which is booted as it is")
    requirements.require(requirements.GUESTS)
    path = file("image")
    with table.blamed("image"):
        disk = disks.inspect(path)
    firmware = _firmware(table, disk, is_boot)
    variables = file("uefi_variables") if "uefi_variables" in table else None
    if firmware != "bios":
        requirements.require(requirements.UEFI)
    if variables and variables.stat().st_size != domain.FLASH[firmware][1].stat().st_size:
        raise table.error("uefi_variables", f"must be a store like {domain.FLASH[firmware][1]}")
    return OwnImage(disk, _login(table, file), firmware, variables)


def _firmware(table: Table, disk: disks.Disk, is_boot: bool) -> str:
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
    method = table.choice("login", logins.METHODS) if "login" in table else usual
    if method != "ssh":
        for key in ("user", "ssh_key"):
            if key in table:
                raise table.error(key, f'cannot go with login = "{method}"')
        requirements.require(requirements.SEED if method == "cloud-init" else ())
        return Login(method)
    user, key_file = table.optional_text("user") or "root", file("ssh_key")
    if not _USER.fullmatch(user):
        raise table.error("user", f"{user!r} is not the name of an account")
    with table.blamed("ssh_key"):
        logins.check_key(key_file)
    return Login(method, user, key_file)

"""Finds profiles by name or by file, and follows their `extends`."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swtpm_timing._support import paths
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.profiles import pro_format, toml_format
from swtpm_timing.profiles.model import Profile
from swtpm_timing.profiles.persona import Persona

TEMPORARY, ADMINISTRATORS, SHIPPED = paths.PROFILE_FOLDERS

MAX_EXTENDS = 16

_SWTPMS_OWN = ("default-v1", "null", "custom")
_SUFFIXES = (".toml", ".pro")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}")


FOLDER = paths.DATA / "profiles" / "measurements"


def names() -> list[str]:
    """Return the names of all that are installed."""
    return sorted(
        {
            path.stem
            for folder in (ADMINISTRATORS, SHIPPED)
            for suffix in _SUFFIXES
            for path in folder.glob(f"*{suffix}")
            if _NAME.fullmatch(path.stem)
        }
    )


def find(name: str, root: Path = Path("/")) -> Profile:
    """Return the profile of this name, on this host or in the lab whose tree is at `root`.

    The name is never a path, so a root hook may call this.
    """
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.120} is not the name of a profile; to use a file of your own, put it in"
            f" {ADMINISTRATORS} and give its name without the suffix"
        )
    candidates = _candidates(name, [root / TEMPORARY.relative_to("/"), ADMINISTRATORS, SHIPPED])
    if not candidates:
        raise InputError(_unknown(name))
    return _read(candidates[0], [])


def load(name_or_file: str | Path, folder: Path = Path()) -> Profile:
    """Return the profile in a file, if this has a slash or a suffix, or else that of this name.

    A relative path starts at `folder`.
    """
    if isinstance(name_or_file, Path) or is_file_name(name_or_file):
        return _read(folder / name_or_file, [])
    if not _NAME.fullmatch(name_or_file):
        raise InputError(f"{name_or_file!r:.120} is neither a profile's name nor a file's path")
    return find(name_or_file)


def is_installed(profile: Profile) -> bool:
    """Return whether the profile's name leads to the very file that it was read from."""
    if not _NAME.fullmatch(profile.name):
        return False
    return _candidates(profile.name, [ADMINISTRATORS, SHIPPED])[:1] == [profile.path]


def inputs_of(profile: Profile) -> list[Path]:
    """Return all that must stay as it is, for the same name or path to give the same profile."""
    files = [one.path.absolute() for one in profile.lineage if one.path]
    folders = (TEMPORARY, ADMINISTRATORS, SHIPPED, *(file.parent for file in files))
    return [*files, *folders, paths.PRICE_LIBRARY]  # the last is new with each installation


def own_files(profile: Profile) -> list[Path]:
    """Return the files that a profile was read from, except those in an installed folder."""
    files = (Path(os.path.normpath(one.path)) for one in profile.lineage if one.path)
    return [file for file in files if file.parent not in (ADMINISTRATORS, SHIPPED)]


def real_chips() -> list[Profile]:
    """Return each installed chip once: without aliases, and without what-if profiles."""
    return [one for one in map(find, names()) if not one.is_alias and not one.what_if]


def persona_of(profile: Profile) -> Persona:
    """Return a profile's persona, or say which profiles have one."""
    if profile.persona:
        return profile.persona
    cause = "only a TPM 2.0 can" if profile.tpm_version == "1.2" else "its abilities are not known"
    raise InputError(
        f"profile {profile.name} has no persona, since {cause}. Every real TPM 2.0 of"
        " `swtpm-timing profiles list` has one"
    )


def is_file_name(text: str) -> bool:
    return "/" in text or text.lower().endswith(_SUFFIXES)


def _candidates(name: str, folders: Sequence[Path]) -> list[Path]:
    files = (folder / f"{name}{suffix}" for folder in folders for suffix in _SUFFIXES)
    return [file for file in files if file.is_file()]


def _unknown(name: str) -> str:
    if name in _SWTPMS_OWN:
        return (
            f"unknown profile {name!r}: that is one of swtpm's own profiles, which choose"
            " algorithms; give it to swtpm, and here a chip from `swtpm-timing profiles list`"
        )
    return (
        f"unknown profile {name!r}{suggestion(name.lower(), names())};"
        " `swtpm-timing profiles list` shows them all"
    )


def _read(path: Path, children: list[Path]) -> Profile:
    if path.suffix.lower() == ".pro":
        return pro_format.read(path)
    return toml_format.read(path, lambda name: _read_parent(name, [*children, path]))


def _read_parent(name: str, children: list[Path]) -> Profile:
    child = children[-1]
    if not name.isprintable() or not (is_file_name(name) or _NAME.fullmatch(name)):
        raise InputError(f"{child}: extends: {name!r:.120} is neither a name nor a file")
    if is_file_name(name):
        candidates = [child.parent / name]
        if not candidates[0].is_file():
            raise InputError(f"{child}: extends: there is no file {candidates[0]}")
    else:
        # Its own folder comes first, so that no administrator's file changes a shipped chip. The
        # file itself comes last, so that it can extend the shipped profile that it replaces.
        candidates = _candidates(name, [child.parent, ADMINISTRATORS, SHIPPED])
        candidates.sort(key=child.samefile)
    if not candidates:
        raise InputError(f"{child}: extends: {_unknown(name)}")
    if any(candidates[0].samefile(file) for file in children):
        loop = " -> ".join(file.name for file in [*children, candidates[0]])
        raise InputError(f"{child}: extends: the profiles form a loop: {loop}")
    if len(children) > MAX_EXTENDS:
        raise InputError(f"{children[0]}: extends: more than {MAX_EXTENDS} profiles deep")
    return _read(candidates[0], children)


def figures(paper: str) -> dict[str, Any]:
    return tomllib.loads((FOLDER / f"{paper}.toml").read_text("utf-8"))

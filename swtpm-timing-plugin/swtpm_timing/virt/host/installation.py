"""The installed files, in a host's tree or a lab's: as they are, as they should be, and the change.

Installing, removing and putting back after a failure are all `apply` of some `State`.
"""

import contextlib
import json
import re
import shlex
import shutil
import stat
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from swtpm_timing._support import formats, outfile, paths, system
from swtpm_timing.errors import Error, blamed
from swtpm_timing.virt import layout, selinux
from swtpm_timing.virt.host import apparmor, environment

_ROOT = Path("/")
# Lists the folders and shared files that were not there before, for the removal.
_RECORD = layout.LIBRARY.with_name("installation.json")
_FORMAT = 1

# libvirtd runs these for every VM, so they arrive after all that they need, and leave first.
_ENTRY_POINTS = (layout.WRAPPER, layout.HOOK)
_OUR_FILES = (layout.LIBRARY, layout.SELINUX_MODULE, _RECORD, apparmor.OUR_PROFILES)
_FILES = (*_OUR_FILES, *apparmor.SHARED_FILES, *_ENTRY_POINTS)
_FOLDERS = {layout.RUN, layout.TRACES, *(folder for file in _FILES for folder in file.parents)}


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class State:
    """Which of the files and folders that we may touch exist. Paths are as libvirtd sees them."""

    files: Mapping[Path, File]
    folders: frozenset[Path]
    copy: environment.Files = field(default_factory=dict)  # in `layout.ENVIRONMENT`


def present(root: Path) -> State:
    files = {
        path: File(file.read_bytes(), stat.S_IMODE(file.stat().st_mode))
        for path in _FILES
        if (file := layout.under(root, path)).exists()
    }
    folders = frozenset(one for one in _FOLDERS if layout.under(root, one).exists())
    return State(files, folders, environment.read_copy(layout.under(root, layout.ENVIRONMENT)))


def installed(root: Path, python: Path) -> State:
    """Return the state of `root` with this release installed, and its hook running `python`."""
    for program in _ENTRY_POINTS:
        if _is_foreign(root, program):
            raise Error(f"{program} exists and is not swtpm-timing's: move it away first")
    bare = removed(root)
    files = {
        **bare.files,
        layout.LIBRARY: File(paths.PRELOAD_LIBRARY.read_bytes(), 0o755),
        layout.SELINUX_MODULE: File(
            environment.render("selinux/swtpm_timing.cil.in", _as_regex, python)
        ),
        layout.WRAPPER: File(paths.WRAPPER.read_bytes(), 0o755),
        layout.HOOK: File(environment.render("hook.in", shlex.quote, python), 0o755),
    }
    for path, block in apparmor.blocks(root, python).items():
        theirs = files.get(path, File(b""))
        files[path] = File(theirs.content + block, theirs.mode)
        files[apparmor.OUR_PROFILES] = File(apparmor.our_profiles(python))
    created = {folder for file in files for folder in file.parents} - bare.folders
    folders = bare.folders | created | (present(root).folders & {layout.RUN, layout.TRACES})
    created |= set(apparmor.SHARED_FILES) & (files.keys() - bare.files.keys())
    names = sorted(str(path.relative_to(_ROOT)) for path in created)
    files[_RECORD] = File(json.dumps({"format": _FORMAT, "created": names}).encode())
    return State(
        files, folders, environment.files_to_copy() if python == environment.COPIED_PYTHON else {}
    )


def removed(root: Path, *, keep_hook: bool = False) -> State:
    """Return the state of `root` with nothing of ours in it."""
    now, created = present(root), _created(root)
    kept = [layout.HOOK] if keep_hook else []
    if keep_hook and root == _ROOT and selinux.is_enabled():
        # Without our module, libvirtd may not run the hook, and then starts no VM at all.
        kept += [layout.SELINUX_MODULE, _RECORD]
    files = {}
    for path, file in now.files.items():
        if path in apparmor.SHARED_FILES:
            theirs = apparmor.without_our_rules(file.content)
            if theirs or path not in created:
                files[path] = File(theirs, file.mode)
        elif _is_foreign(root, path) or path in kept:
            files[path] = file
    return State(files, now.folders - created - {layout.RUN, layout.TRACES})


def apply(root: Path, wanted: State, load_rules: Callable[[], None] = lambda: None) -> bool:
    """Bring `root` to a state, harming no VM that starts meanwhile. Return whether a file changed.

    `load_rules` is called once the confinement rules are written. A folder that has come to hold
    someone's files, such as traces, stays.
    """
    now = present(root)
    changed = [path for path in _FILES if wanted.files.get(path) != now.files.get(path)]
    for draft in layout.DRAFTS.values():
        layout.under(root, draft).unlink(missing_ok=True)
    for path in reversed(changed):
        if path not in wanted.files:
            layout.under(root, path).unlink()
    for path in changed:
        if path in wanted.files and path not in _ENTRY_POINTS:
            layout.make_folder(layout.under(root, path.parent))
            outfile.write(layout.under(root, path), *wanted.files[path])
    environment.write_copy(layout.under(root, layout.ENVIRONMENT), wanted.copy)
    load_rules()
    for path in changed:
        if path in wanted.files and path in _ENTRY_POINTS:
            _write_entry_point(root, path, wanted.files[path])
    if layout.RUN not in wanted.folders and layout.LIBRARY not in wanted.files:
        shutil.rmtree(layout.under(root, layout.RUN), ignore_errors=True)
    for folder in sorted(_FOLDERS - wanted.folders, reverse=True):
        with contextlib.suppress(OSError):
            layout.under(root, folder).rmdir()
    return bool(changed) or wanted.copy != now.copy


def place(root: Path, python: Path = Path(sys.executable)) -> bool:
    """Install under `root`, or bring an installation up to date. Return whether it changed."""
    return apply(root, installed(root, python))


def _write_entry_point(root: Path, path: Path, file: File) -> None:
    target, draft = layout.under(root, path), layout.under(root, layout.DRAFTS[path])
    layout.make_folder(target.parent)
    outfile.write(draft, *file)
    if root == _ROOT:
        selinux.relabel(draft)
    draft.replace(target)


def _is_foreign(root: Path, path: Path) -> bool:
    file = layout.under(root, path)
    return path in _ENTRY_POINTS and file.exists() and not system.is_ours(file)


def _created(root: Path) -> set[Path]:
    path = layout.under(root, _RECORD)
    try:
        with blamed(path):
            record = formats.decode_json(path.read_bytes(), dict[str, Any], _FORMAT)
    except (FileNotFoundError, ValueError):
        return set()
    return {_ROOT / name for name in record["created"]}


def _as_regex(path: str) -> str:
    """SELinux takes no space or quotation mark in a pattern."""
    return re.sub(r'[\s"]', ".", re.sub(r"([][.^$*+?(){}|\\])", r"\\\1", path))

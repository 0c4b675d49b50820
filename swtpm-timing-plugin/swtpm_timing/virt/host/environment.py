"""The Python environment that libvirtd runs as root, and the templates that name its paths.

If users other than root can write to the environment that runs the installer, as in a user's
clone, the hook gets a copy of the parts that it needs.
"""

import compileall
import grp
import importlib.util
import os
import pwd
import re
import shlex
import shutil
import stat
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from swtpm_timing._support import paths, processes
from swtpm_timing.errors import Error
from swtpm_timing.virt import layout, namespaces

Files = Mapping[Path, bytes]
"""The contents of a copy, by path inside it."""

COPIED_PYTHON = layout.ENVIRONMENT / "bin/python"

# What the hook and the extensions import. cryptography needs the last two in some versions.
_MODULES = (
    *("swtpm_timing", "msgspec", "libvirt", "libvirtmod"),
    *("cryptography", "_cffi_backend", "typing_extensions"),
)
_INTERPRETER = Path(sys.executable).resolve()
_PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": "."}))
_SETTINGS = Path("pyvenv.cfg")
_EXECUTABLE = re.compile(rb"\x7fELF|#!")


def choose_python() -> Path:
    """Return the Python that the hook can safely run: this one, or the copy's."""
    exposed = next(
        filter(None, map(_exposed_on_the_way, (layout.HOOK, layout.WRAPPER, COPIED_PYTHON))), None
    )
    if exposed:
        raise Error(f"libvirtd would run files under {exposed} as root: let only root write to it")
    if not writable_by_others(Path(sys.executable)) and not _exposed_in(paths.PACKAGE):
        return Path(sys.executable)
    if exposed := writable_by_others(_INTERPRETER):
        raise Error(
            f"libvirtd would run {_INTERPRETER} as root, and other users can write to {exposed}:"
            " let only root write to it, or install swtpm-timing for the system's Python"
        )
    return COPIED_PYTHON


def python_of(hook: Path) -> Path | None:
    """Return the Python that an installed hook runs."""
    found = re.search(r"\| (.*) -I -B -m swtpm_timing", hook.read_text(errors="replace"))
    return Path(shlex.split(found[1])[0]) if found else None


def writable_by_others(python: Path) -> Path | None:
    """Return a path through which a user other than root can change what a Python runs."""
    settings = python.parents[1] / _SETTINGS
    exposed = _exposed_in(settings.parent) if settings.exists() else None
    if exposed := exposed or _exposed_on_the_way(python):
        return exposed
    # Only now is it safe to run.
    search_path = processes.output(
        [python, "-I", "-B", "-c", "import sys; print(*sys.path, sep='\\n')"]
    )
    return next(filter(None, (_exposed_in(Path(line)) for line in search_path.splitlines())), None)


def files_to_copy() -> Files:
    files = {
        _SETTINGS: f"home = {_INTERPRETER.parent}\ninclude-system-site-packages = true\n".encode()
    }
    for spec in filter(None, map(importlib.util.find_spec, _MODULES)):
        origin = Path(spec.origin or "")
        if spec.submodule_search_locations:
            files |= {_PACKAGES / spec.name / k: v for k, v in read_copy(origin.parent).items()}
        else:
            files[_PACKAGES / origin.name] = origin.read_bytes()
    return files


def read_copy(folder: Path) -> Files:
    """Return the files under a folder, without the bytecode and link that `write_copy` adds."""
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".pyc" and path != folder / "bin/python"
    }


def write_copy(folder: Path, files: Files) -> None:
    """Replace the copy in `folder` by renaming, or remove it if there are no `files`."""
    new, old = folder.with_suffix(".new"), folder.with_suffix(".old")
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    if files == read_copy(folder):
        return
    if files:
        umask = os.umask(0o022)  # swtpm's account runs the extensions from here.
        try:
            _fill(new, files)
        finally:
            os.umask(umask)
    if folder.exists():
        folder.rename(old)
    if files:
        new.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def render(template: str, quote: Callable[[str], str], python: Path) -> bytes:
    """Return a file of `libvirt/`, with each `@NAME@` replaced by `quote` of its value."""
    is_copy = python == COPIED_PYTHON
    package = layout.ENVIRONMENT / _PACKAGES / "swtpm_timing" if is_copy else paths.PACKAGE
    values = {
        "HOOK": layout.HOOK,
        "HOOK_DRAFT": layout.DRAFTS[layout.HOOK],
        "INTERPRETER": _INTERPRETER,
        "LIBRARY": layout.LIBRARY,
        "NAMESPACES": namespaces.PATTERN,
        "ORIGIN": sys.executable,
        "PACKAGE": package,
        "PACKAGE_LIBRARY": paths.PRELOAD_LIBRARY,
        "PREFIX": layout.ENVIRONMENT if is_copy else Path(sys.prefix).resolve(),
        "PYTHON": python,
        "RUN": layout.RUN,
        "SAVE_WATCHER": package / paths.SAVE_WATCHER.relative_to(paths.PACKAGE),
        "SESSION_RUN": layout.SESSION_RUN,
        "SESSION_TRACES": layout.SESSION_TRACES,
        "STANDARD_LIBRARY": sysconfig.get_path("stdlib"),
        "TRACES": layout.TRACES,
        "WRAPPER": layout.WRAPPER,
        "WRAPPER_DRAFT": layout.DRAFTS[layout.WRAPPER],
    }
    text = (paths.DATA / "libvirt" / template).read_text()
    return re.sub(r"@([A-Z_]+)@", lambda name: quote(str(values[name[1]])), text).encode()


def _fill(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o755 if _EXECUTABLE.match(content) else 0o644)
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(_INTERPRETER)
    # The hook writes no bytecode, and compiling at each start would be slow.
    compileall.compile_dir(folder, quiet=2, rx=re.compile("/swtpm_timing/data/"))


def _exposed_in(tree: Path) -> Path | None:
    """Return the first path in or above a tree that a user other than root can write to."""
    if exposed := _exposed_on_the_way(tree):
        return exposed
    for path in _walk(tree):
        if path.is_symlink():
            if path.resolve() != Path(os.devnull) and (exposed := _exposed_on_the_way(path)):
                return exposed
        elif _others_can_write(path):
            return path
    return None


def _walk(tree: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(tree):
        yield from (Path(folder, name) for name in (*folders, *files))


def _exposed_on_the_way(path: Path) -> Path | None:
    """In a sticky folder such as /tmp, others cannot replace an entry that exists and is root's."""
    for way in (path, path.resolve()):
        for step, below in zip((way, *way.parents), (None, way, *way.parents), strict=False):
            if step.exists() and _others_can_write(step):
                facts = step.stat()
                if facts.st_uid or not (facts.st_mode & stat.S_ISVTX and below and below.exists()):
                    return step
    return None


def _others_can_write(path: Path) -> bool:
    facts = path.stat()
    if facts.st_uid or facts.st_mode & stat.S_IWOTH:
        return True
    if not facts.st_mode & stat.S_IWGRP:
        return False
    # Older Debian hosts give /usr/local to the group staff, which usually has no members.
    members = {user.pw_name for user in pwd.getpwall() if user.pw_gid == facts.st_gid}
    members.update(*(group.gr_mem for group in grp.getgrall() if group.gr_gid == facts.st_gid))
    return bool(members - {"root"}) or "system.posix_acl_access" in os.listxattr(path)

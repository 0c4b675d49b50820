"""Puts the hook, the wrapper and the plugin into a tree, a host's or a lab's, and removes them."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swtpm_timing._support import formats, outfile, paths, stock
from swtpm_timing.errors import Error, blamed
from swtpm_timing.virt import layout
from swtpm_timing.virt.domain import metadata

APPARMOR = Path("/etc/apparmor.d")
DAEMONS = ("virtqemud", "libvirtd")  # a host runs its VMs under one of these

_TEMPLATES = paths.DATA / "libvirt"
# Lists the folders and shared files that were not there before, for `remove`.
_RECORD = layout.LIBRARY.with_name("installation.json")
_FORMAT = 1
# Each of libvirt's AppArmor files includes its namesake under `local`, for additions like ours.
_APPARMOR_FILES = {
    **{f"usr.sbin.{daemon}": "daemon.in" for daemon in DAEMONS},
    "abstractions/libvirt-qemu": "vm.in",
}
_BEGIN, _END = b"\n# BEGIN swtpm-timing\n", b"# END swtpm-timing\n"


def place(root: Path, python: Path | None = None) -> bool:
    """Install under `root`, or bring an installation up to date. Return whether it changed."""
    for script in (layout.WRAPPER, layout.HOOK):
        if _is_foreign(layout.under(root, script)):
            raise Error(f"{script} exists and is not swtpm-timing's: move it away first")
    contents = {
        layout.LIBRARY: paths.PRELOAD_LIBRARY.read_bytes(),
        layout.SELINUX_MODULE: _render("selinux/swtpm_timing.cil.in", str),
        layout.WRAPPER: _render("wrapper.in", shlex.quote),
        layout.HOOK: _render("hook.in", shlex.quote, python),
    }
    rules = {
        APPARMOR / "local" / name: _render(f"apparmor/{template}", str)
        for name, template in _APPARMOR_FILES.items()
        if layout.under(root, APPARMOR / name).exists()
    }

    before = _state(root, [*contents, *rules])
    created = _created(root)
    for path in (*contents, *rules):
        created += layout.make_folder(layout.under(root, path.parent))
    created += [new for path in rules if not (new := layout.under(root, path)).exists()]
    record = {"format": _FORMAT, "created": [str(path.relative_to(root)) for path in created]}
    _replace(layout.under(root, _RECORD), json.dumps(record).encode(), 0o644)
    for path, block in rules.items():
        target = layout.under(root, path)
        target.write_bytes(_without_our_rules(target) + _BEGIN + block + _END)
    for path, content in contents.items():
        _replace(layout.under(root, path), content, 0o644 if path.suffix == ".cil" else 0o755)
    return _state(root, [*contents, *rules]) != before


def remove(root: Path, *, keep_hook: bool = False) -> bool:
    """Undo `place`. Traces stay. Return whether anything was installed."""
    created = _created(root)
    scripts = [layout.WRAPPER] if keep_hook else [layout.HOOK, layout.WRAPPER]
    files = [layout.under(root, path) for path in scripts]
    files = [script for script in files if not _is_foreign(script)]
    files += [layout.under(root, path) for path in (layout.LIBRARY, layout.SELINUX_MODULE, _RECORD)]
    installed = any(path.exists() for path in files)
    for name in _APPARMOR_FILES:
        local = layout.under(root, APPARMOR / "local" / name)
        if local.exists() and _BEGIN in local.read_bytes():
            local.write_bytes(_without_our_rules(local))
            if local in created and not local.stat().st_size:
                local.unlink()
    for path in files:
        path.unlink(missing_ok=True)
    shutil.rmtree(layout.under(root, layout.RUN), ignore_errors=True)
    for folder in (layout.under(root, layout.TRACES), *reversed(created)):
        with contextlib.suppress(OSError):  # It has come to hold someone's files.
            folder.rmdir()
    return installed


def apparmor_files_without_rules(root: Path) -> list[Path]:
    """Return the places where libvirt's AppArmor profiles look for our rules, and find none."""
    lacking = []
    for name in _APPARMOR_FILES:
        local = layout.under(root, APPARMOR / "local" / name)
        has_rules = local.exists() and _BEGIN in local.read_bytes()
        if layout.under(root, APPARMOR / name).exists() and not has_rules:
            lacking.append(APPARMOR / "local" / name)
    return lacking


def _state(root: Path, files: list[Path]) -> dict[Path, tuple[int, bytes]]:
    there = (layout.under(root, file) for file in files)
    return {path: (path.stat().st_mode, path.read_bytes()) for path in there if path.exists()}


def _is_foreign(script: Path) -> bool:
    return script.exists() and not stock.is_ours(script)


def _created(root: Path) -> list[Path]:
    path = layout.under(root, _RECORD)
    try:
        with blamed(path):
            record = formats.decode_json(path.read_bytes(), dict[str, Any], _FORMAT)
    except (FileNotFoundError, ValueError):
        return []
    return [root / name for name in record["created"]]


def _render(template: str, quote: Callable[[str], str], python: Path | None = None) -> bytes:
    values = {
        "INTERPRETER": Path(sys.executable).resolve(),
        "LIBRARY": layout.LIBRARY,
        "NAMESPACES": metadata.NAMESPACES_PATTERN,
        "PYTHON": python or sys.executable,
        "RUN": layout.RUN,
        "SESSION_RUN": layout.SESSION_RUN,
        "SESSION_TRACES": layout.SESSION_TRACES,
        "SWTPM": stock.swtpm(),
        "TRACES": layout.TRACES,
        "WRAPPER": layout.WRAPPER,
    }
    text = (_TEMPLATES / template).read_text()
    return re.sub(r"@([A-Z_]+)@", lambda name: quote(str(values[name[1]])), text).encode()


def _without_our_rules(local: Path) -> bytes:
    content = local.read_bytes() if local.exists() else b""
    return re.sub(_BEGIN + b".*?" + _END, b"", content, flags=re.DOTALL)


def _replace(path: Path, content: bytes, mode: int) -> None:
    """Write by renaming, because a running swtpm has the old library mapped."""
    with outfile.replacing(path) as file:
        file.buffer.write(content)
        os.fchmod(file.fileno(), mode)

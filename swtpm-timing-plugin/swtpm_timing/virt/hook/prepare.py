"""Before swtpm starts: makes the VM's folder, where the wrapper and the plugin find their files."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing.errors import Error
from swtpm_timing.virt import layout
from swtpm_timing.virt.hook import cache
from swtpm_timing.virt.layout import VmFiles


def prepare(domain: Element, files: VmFiles) -> None:
    is_root = os.geteuid() == 0
    owner = layout.swtpm_account().pw_uid if is_root else os.geteuid()
    compiled, is_traced, manifest = cache.compiled(domain, files.folder.parent)
    if not layout.WRAPPER.exists():
        raise Error(f"the wrapper {layout.WRAPPER} is missing: {layout.REINSTALL}")

    # The folders stay ours, so swtpm's account can write to these files but not replace them.
    layout.make_folder(files.folder)
    _create(files.pid, owner=owner)
    _create(files.status, owner=owner)
    _create(files.recent, owner=owner, mode=0o600)
    os.mkfifo(files.saving, 0o600)
    os.chown(files.saving, owner, -1)
    if is_traced:
        layout.make_folder(files.trace.parent)
        _set_aside(files.trace)
        _create(files.trace, owner=owner, mode=0o600)
        _create(files.traced)
    if manifest:
        _create(files.extensions, manifest)
    if domain.find("devices/tpm[@model='tpm-crb']") is not None:
        _create(files.crb)
    if (source := domain.find("devices/tpm/backend/source[@path]")) is not None:
        _create(files.source, f"{source.get('path')}\n")
    _create(files.settings, compiled)
    if not is_root:
        from swtpm_timing.virt import selinux

        selinux.relabel(files.folder.parent, files.trace.parent)  # Root's get theirs from policy.


def _create(path: Path, content: str = "", *, owner: int = -1, mode: int = 0o644) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content.encode())
        os.fchmod(file.fileno(), mode)
        os.fchown(file.fileno(), owner, -1)


def _set_aside(trace: Path) -> None:
    """Keep the last run's trace, unless it is the bare header of a start that failed."""
    if not trace.exists():
        return
    with trace.open("rb") as lines:
        has_commands = bool(lines.readline() and lines.read(1))
    if has_commands:
        trace.replace(trace.with_suffix(".previous.jsonl"))
    else:
        trace.unlink()

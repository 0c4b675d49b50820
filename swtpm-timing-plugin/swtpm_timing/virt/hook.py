"""The hook's work for a VM that asks for a profile. A failure here stops the VM from starting.

At `prepare` it leaves a table for the wrapper to find. At `start`, when swtpm runs and QEMU does
not yet, it demands the plugin's own word that it is in place. At `migrate`, on the destination,
it checks that the VM would get the figures that it has.
"""

import os
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from swtpm_timing._support import stock
from swtpm_timing.errors import Error
from swtpm_timing.plugin import counters, extension_files, preloading
from swtpm_timing.virt import companion, layout
from swtpm_timing.virt.domain import digest_note, metadata, tables
from swtpm_timing.virt.host import selinux
from swtpm_timing.virt.layout import VmFiles

_REFUSED = 2
_PLUGIN_TIMEOUT_S = 10
_REINSTALL = "run `swtpm-timing libvirt install`"


def run(operation: str, domain: ElementTree.Element) -> None:
    settings = metadata.parse(domain)
    if settings is None:
        return
    uuid = domain.findtext("uuid", "")
    files = VmFiles.system(uuid) if os.geteuid() == 0 else VmFiles.session(uuid)
    code = extension_files.digest(settings.extensions)
    if operation == "migrate":
        digest_note.require_same(domain, tables.compile_for(domain, settings), code)
    elif operation == "prepare":
        owner = layout.swtpm_account().pw_uid if os.geteuid() == 0 else os.geteuid()
        compiled = tables.compile_for(domain, settings)
        manifest = metadata.manifest_for(domain, settings, owner)
        _prepare(files, owner, compiled, settings.trace)
        if manifest:
            tables.publish(files.extensions, manifest)
        if domain.find("devices/tpm[@model='tpm-crb']") is not None:
            files.crb.touch()
        if (source := domain.find("devices/tpm/backend/source[@path]")) is not None:
            tables.publish(files.source, f"{source.get('path')}\n")
        selinux.relabel(files.folder.parent, files.trace.parent)
    else:
        pid = _verify(files)
        note = digest_note.note(files.table.read_text("utf-8"), code)
        setting = [
            uuid,
            digest_note.NAMESPACE,
            "--live",
            "--key",
            digest_note.PREFIX,
            "--set",
            note,
        ]
        companion.start(files.saving, pid, domain.findtext("name", ""), setting)


def _prepare(files: VmFiles, owner: int, compiled: str, trace: bool) -> None:
    _require_installation(owner)
    # The folders stay ours, so swtpm's account can write to these files but not replace them.
    layout.make_folder(files.folder)
    _create(files.pid, owner, 0o644)
    _create(files.status, owner, 0o644)
    _create(files.recent, owner, 0o600)
    os.mkfifo(files.saving, 0o600)
    os.chown(files.saving, owner, -1)
    if trace:
        layout.make_folder(files.trace.parent)
        _set_aside(files.trace)
        _create(files.trace, owner, 0o600)
        files.traced.touch()
    tables.publish(files.table, compiled)


def _require_installation(user: int) -> None:
    if not layout.WRAPPER.exists():
        raise Error(f"the wrapper {layout.WRAPPER} is missing: {_REINSTALL}")
    try:
        preloading.probe(stock.swtpm(), library=layout.LIBRARY, user=user)
    except preloading.NotLoadedError as error:
        raise Error(f"{error} ({_REINSTALL})") from None


def _create(path: Path, owner: int, mode: int) -> None:
    path.touch(0o600, exist_ok=False)
    path.chmod(mode)
    os.chown(path, owner, -1)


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


def _verify(files: VmFiles) -> int:
    """Return the process id of the swtpm in which the plugin has taken hold."""
    if not files.pid.read_text():
        raise Error(
            f"{layout.WRAPPER_UNUSED} {layout.WRAPPER}, so the TPM would not be timed: "
            f"restart libvirtd, with {layout.WRAPPER.parent} ahead of the stock swtpm on its PATH"
        )
    deadline = time.monotonic() + _PLUGIN_TIMEOUT_S
    while (report := counters.read(files.status)) is None:
        if time.monotonic() > deadline:
            raise Error(
                f"the plugin {layout.LIBRARY} did not load into this VM's swtpm: "
                f"look for an AppArmor or SELinux denial, and {_REINSTALL}"
            )
        time.sleep(0.01)
    return report.pid


def main() -> None:
    try:
        run(sys.argv[1], ElementTree.parse(sys.stdin.buffer).getroot())
    except (Error, OSError) as error:
        print(f"swtpm-timing: {error}", file=sys.stderr)
        sys.exit(_REFUSED)


if __name__ == "__main__":
    main()

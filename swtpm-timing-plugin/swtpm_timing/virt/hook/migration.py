"""Keeps a migration from changing a VM's timing: the source notes a digest, and it is checked."""

import contextlib
import os
import select
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing.errors import Error
from swtpm_timing.plugin import extension_files
from swtpm_timing.virt.domain import compiling, digest_note, metadata
from swtpm_timing.virt.layout import VmFiles

_RETRY_S = 1


def check_arrival(domain: Element) -> None:
    if settings := metadata.parse(domain):
        compiled = compiling.compile_for(domain, settings)
        digest_note.require_same(domain, compiled, extension_files.digest(settings.extensions))


def note_digest(domain: Element, files: VmFiles, swtpm_pid: int, status_folder: Path) -> None:
    """Put the note in the VM's running XML, as soon as libvirt has finished starting the VM."""
    from swtpm_timing.virt import connection, live

    settings = metadata.parse(domain)
    extensions = extension_files.digest(settings.extensions if settings else ())
    os.environ["LIBVIRT_AUTOSTART"] = "0"
    uri = "qemu:///system"
    if os.geteuid() != 0:
        uri = "qemu:///session"
        os.environ["XDG_RUNTIME_DIR"] = str(status_folder).removesuffix("/libvirt/qemu/run")
    swtpm = os.pidfd_open(swtpm_pid)
    while True:
        # libvirt gives up on the call after 30 s, which an incoming migration may outlast.
        with contextlib.suppress(Error), connection.connect(uri) as daemon, live.locked(files):
            vm = daemon.lookupByUUIDString(domain.findtext("uuid"))
            note = digest_note.note(files.settings.read_text("utf-8"), extensions)
            connection.set_metadata(vm, digest_note.NAMESPACE, digest_note.PREFIX, note, live=True)
            return
        if select.select([swtpm], [], [], _RETRY_S)[0]:
            return

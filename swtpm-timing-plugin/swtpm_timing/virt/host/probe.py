"""A small paused VM, which shows whether libvirtd can start VMs through the installation."""

import contextlib
import secrets
import tempfile
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import libvirt

from swtpm_timing.errors import Error
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.virt import connection, diskless, layout, status
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.host import apparmor, denials

TIMED = Settings("instant", trace=True)

_DENIALS_ARRIVE_S = 1


class IgnoredError(Error):
    """libvirtd has not noticed the hook or the wrapper."""

    def __init__(self, part: str) -> None:
        super().__init__(f"libvirtd ignores {part}")
        self.part = part


@dataclass(frozen=True)
class Probe:
    """Its name and UUID are chosen in advance, so that another process can clean up after it."""

    name: str = field(default_factory=lambda: f"swtpm-timing-probe-{secrets.token_hex(4)}")
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))

    def run(
        self, daemon: libvirt.virConnect, settings: Settings | None, tpm_version: str = "2.0"
    ) -> None:
        """Start the VM with these settings, or untimed, and end it. Raise whatever is wrong."""
        began = time.time()
        try:
            self._start(daemon, settings, tpm_version)
        except IgnoredError:
            raise
        except (Error, libvirt.libvirtError) as error:
            if layout.WRAPPER_UNUSED in str(error):
                raise IgnoredError("the wrapper") from None
            time.sleep(_DENIALS_ARRIVE_S)
            failure = f"{'a timed' if settings else 'an untimed'} test VM did not start"
            lines = [f"{failure}: {str(error).strip()}", *denials.since(began)]
            raise Error("\n".join(lines)) from error

    def clean_up(self, daemon: libvirt.virConnect) -> None:
        """End the VM and remove its files, after a `run` that was cut short."""
        with contextlib.suppress(libvirt.libvirtError):
            daemon.lookupByUUIDString(self.uuid).destroy()
        diskless.remove_files(self.name, self.uuid, Path("/"))
        apparmor.forget_vm(self.uuid)
        layout.VmFiles.system(self.uuid).trace.unlink(missing_ok=True)

    def _start(self, daemon: libvirt.virConnect, settings: Settings | None, version: str) -> None:
        with contextlib.ExitStack() as stack:
            root = connection.root_of(daemon) or Path("/")
            files = layout.VmFiles.system(self.uuid, root)
            if connection.is_session(daemon):
                # A session keeps its state elsewhere, and swtpm_setup then makes the TPM.
                root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                files = layout.VmFiles.session(self.uuid)
            elif root == Path("/"):
                stack.callback(apparmor.forget_vm, self.uuid)
            stack.callback(files.trace.unlink, missing_ok=True)
            timing = metadata.element(settings) if settings else None
            xml = stack.enter_context(
                diskless.definition(self.name, version, timing, root, self.uuid)
            )
            flags = libvirt.VIR_DOMAIN_START_PAUSED | libvirt.VIR_DOMAIN_START_AUTODESTROY
            domain = daemon.createXML(ElementTree.tostring(xml, encoding="unicode"), flags)
            stack.callback(domain.destroy)
            if settings and not files.folder.exists():
                raise IgnoredError("the hook")
            if problem := status.of(domain).problem:
                raise Error(problem)

"""A small paused VM, which shows whether libvirtd can start timed VMs, and what denies it."""

import contextlib
import os
import platform
import re
import secrets
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import libvirt

from swtpm_timing._support import processes
from swtpm_timing._support.messages import printable
from swtpm_timing.errors import Error
from swtpm_timing.launch.settings import Settings
from swtpm_timing.virt import connection, layout, metadata, status
from swtpm_timing.virt.host import apparmor

_DOMAIN = """\
<domain type="qemu">
  <name/><uuid/><metadata/><memory unit="MiB">16</memory><os><type>hvm</type></os><devices/>
</domain>"""


TIMED = Settings("instant", trace=True)

_DENIALS_ARRIVE_S = 1


_AUDIT_LOG = Path("/var/log/audit/audit.log")
_AUDIT_LOG_BYTES = 1 << 20
_MAX_SHOWN = 3

_DENIAL = re.compile(r'audit\((\d+\.\d+):\d+\).*?(apparmor="DENIED".*|avc: +denied.*permissive=0)')
_OURS = re.compile(rf"swtpm.timing|save-watcher|{layout.WRAPPER}")
_LOCAL_FILES = {
    "swtpm": "usr.bin.swtpm",
    "swtpm-timing-extensions": "swtpm-timing",
    **{daemon: f"usr.sbin.{daemon}" for daemon in layout.DAEMONS},
}


@contextlib.contextmanager
def definition(
    name: str,
    tpm_version: str | None,
    timing: Element | None,
    root: Path = Path("/"),
    identity: str | None = None,
) -> Iterator[Element]:
    """Yield such a VM's XML, for the libvirtd at `root`, and afterwards remove its state and logs.

    Its TPM is blank. That spares the seconds that swtpm_setup takes, and the certificate authority
    that it would leave behind.
    """
    identity = identity or str(uuid.uuid4())
    domain = ElementTree.fromstring(_DOMAIN)
    parts = {part.tag: part for part in domain}
    parts["name"].text, parts["uuid"].text = name, identity
    if timing is not None:
        parts["metadata"].append(timing)
    if platform.machine() == "x86_64":  # SeaBIOS finds the TPM through ACPI.
        SubElement(SubElement(domain, "features"), "acpi")
    try:
        if tpm_version:
            tpm = SubElement(parts["devices"], "tpm")
            SubElement(tpm, "backend", type="emulator", version=tpm_version)
            blank = (
                layout.under(root, layout.TPM_STATES)
                / identity
                / f"tpm{tpm_version.removesuffix('.0')}"
            )
            layout.make_folder(blank)
            # Newer libvirt runs swtpm_setup if the folder is empty, or has only hidden files.
            (blank / "blank").touch()
        yield domain
    finally:
        remove_files(name, identity, root)


def remove_files(name: str, identity: str, root: Path) -> None:
    shutil.rmtree(layout.under(root, layout.TPM_STATES) / identity, ignore_errors=True)
    (root / f"var/log/libvirt/qemu/{name}.log").unlink(missing_ok=True)
    (root / f"var/log/swtpm/libvirt/qemu/{name}-swtpm.log").unlink(missing_ok=True)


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
            lines = [f"{failure}: {str(error).strip()}", *since(began)]
            raise Error("\n".join(lines)) from error

    def clean_up(self, daemon: libvirt.virConnect) -> None:
        """End the VM and remove its files, after a `run` that was cut short."""
        with contextlib.suppress(libvirt.libvirtError):
            daemon.lookupByUUIDString(self.uuid).destroy()
        remove_files(self.name, self.uuid, Path("/"))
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
            xml = stack.enter_context(definition(self.name, version, timing, root, self.uuid))
            flags = libvirt.VIR_DOMAIN_START_PAUSED | libvirt.VIR_DOMAIN_START_AUTODESTROY
            domain = daemon.createXML(ElementTree.tostring(xml, encoding="unicode"), flags)
            stack.callback(domain.destroy)
            if settings and not files.folder.exists():
                raise IgnoredError("the hook")
            if problem := status.of(domain).problem:
                raise Error(problem)


def since(unix_time: float) -> list[str]:
    """Return the first denials since then that concern us, or else swtpm, each with its fix."""
    return explained(_log(), unix_time)


def explained(log: str, unix_time: float) -> list[str]:
    denials = [text for when, text in _DENIAL.findall(log) if float(when) >= int(unix_time)]
    ours = list(filter(_OURS.search, denials))
    # Stock swtpm is denied OpenSSL's configuration under libvirt's profiles, and works without it.
    others = [text for text in denials if "swtpm" in text and "openssl.cnf" not in text]
    return list(dict.fromkeys(printable(_explain(text)) for text in ours or others))[:_MAX_SHOWN]


def _log() -> str:
    """The kernel gives denials to auditd if that runs, and otherwise keeps them in its own log."""
    parts = []
    with contextlib.suppress(OSError), _AUDIT_LOG.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _AUDIT_LOG_BYTES, 0))
        parts.append(log.read().decode(errors="replace"))
    with contextlib.suppress(Error):
        parts.append(processes.output(["dmesg"]))
    return "\n".join(parts)


def _explain(denial: str) -> str:
    fields = {key: value.strip('"') for key, value in re.findall(r'(\w+)=("[^"]*"|\S+)', denial)}
    return _apparmor(fields) if "apparmor" in fields else _selinux(denial, fields)


def _apparmor(fields: dict[str, str]) -> str:
    profile, access = fields.get("profile", ""), fields.get("denied_mask", "")
    subject = fields.get("name") or fields.get("capname") or fields.get("family", "")
    local = _LOCAL_FILES.get(Path(profile).name, "abstractions/libvirt-qemu")
    return (
        f"AppArmor's profile {profile} denied {fields.get('operation')} ({access}) of {subject}:"
        f" allow that, or remove a rule that denies it, in /etc/apparmor.d/local/{local},"
        f" then {layout.REINSTALL}"
    )


def _selinux(denial: str, fields: dict[str, str]) -> str:
    permissions = denial.partition("{")[2].partition("}")[0].strip()
    source, target = (f"{fields.get(key)}::".split(":")[2] for key in ("scontext", "tcontext"))
    subject = fields.get("path") or fields.get("name") or fields.get("tclass")
    return (
        f"SELinux denied {source} {permissions} of {subject} ({target}): {layout.REINSTALL}, which"
        " restores our module and labels; if that is what failed, load a module with"
        f" (allow {source} {target} ({fields.get('tclass')} ({permissions})))"
    )

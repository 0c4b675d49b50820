"""The smallest VM that has a TPM. It needs no image: its firmware talks to the TPM."""

import contextlib
import platform
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing.virt import layout

_STATES = "var/lib/libvirt/swtpm"
_DOMAIN = """\
<domain type="qemu">
  <name/><uuid/><metadata/><memory unit="MiB">16</memory><os><type>hvm</type></os><devices/>
</domain>"""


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
            blank = root / _STATES / identity / f"tpm{tpm_version.removesuffix('.0')}"
            layout.make_folder(blank)
            # Newer libvirt runs swtpm_setup if the folder is empty, or has only hidden files.
            (blank / "blank").touch()
        yield domain
    finally:
        remove_files(name, identity, root)


def remove_files(name: str, identity: str, root: Path) -> None:
    shutil.rmtree(root / _STATES / identity, ignore_errors=True)
    (root / f"var/log/libvirt/qemu/{name}.log").unlink(missing_ok=True)
    (root / f"var/log/swtpm/libvirt/qemu/{name}-swtpm.log").unlink(missing_ok=True)

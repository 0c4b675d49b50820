"""Reaching libvirt, with its failures as this package's errors."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import libvirt

from swtpm_timing.errors import Error, InputError, suggestion
from swtpm_timing.virt import layout

_OLDEST_LIBVIRT = 9_000_000


@contextlib.contextmanager
def connect(uri: str | None) -> Iterator[libvirt.virConnect]:
    """Open `uri`, or for None what virsh would open, and report libvirt's failures as `Error`."""
    # libvirt otherwise prints each error as well as raising it.
    libvirt.registerErrorHandler(lambda _context, _error: None, None)
    try:
        with contextlib.closing(libvirt.open(uri)) as connection:
            yield connection
    except libvirt.libvirtError as error:
        raise Error(f"libvirt: {error}") from error


def find_domain(connection: libvirt.virConnect, name: str) -> libvirt.virDomain:
    """Find a VM by its id, UUID or name, in the order that virsh does."""
    domains = connection.listAllDomains()
    known = {domain.name(): domain for domain in domains}
    known |= {domain.UUIDString(): domain for domain in domains}
    known |= {str(domain.ID()): domain for domain in domains if domain.ID() >= 0}
    if name in known:
        return known[name]
    hint = suggestion(name, (domain.name() for domain in domains))
    raise InputError(f"{connection.getURI()} has no VM named {name!r}{hint}")


def definition(domain: libvirt.virDomain, *, as_running: bool = False) -> ElementTree.Element:
    """Return the XML that the VM will next start with, or else the one that it runs with."""
    return ElementTree.fromstring(
        domain.XMLDesc(0 if as_running else libvirt.VIR_DOMAIN_XML_INACTIVE)
    )


def is_session(connection: libvirt.virConnect) -> bool:
    return urlsplit(str(connection.getURI())).path == "/session"


def root_of(connection: libvirt.virConnect) -> Path | None:
    """Return the tree that this libvirtd sees as `/`, or None if it is on another host."""
    uri = urlsplit(str(connection.getURI()))
    if uri.hostname:
        return None
    socket = os.path.realpath(parse_qs(uri.query).get("socket", ["/"])[0])
    lab, found, _ = socket.rpartition(str(layout.SOCKET))
    return Path(lab) if found and lab else Path("/")


def set_metadata(
    domain: libvirt.virDomain, namespace: str, prefix: str, xml: str | None, *, live: bool = False
) -> None:
    """Set or remove the element of a namespace, in the definition or else in the running XML."""
    scope = libvirt.VIR_DOMAIN_AFFECT_LIVE if live else libvirt.VIR_DOMAIN_AFFECT_CONFIG
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml, prefix, namespace, scope)


def require_version(version: int) -> None:
    """Refuse a libvirt that checks whether a VM's swtpm is the very program that it started."""
    if version < _OLDEST_LIBVIRT:
        raise Error(
            f"this is libvirt {version // 10**6}.{version // 1000 % 1000}, and timed VMs need 9.0"
            " or later: under an older one, the wrapper would keep every VM with a TPM from"
            " starting. `swtpm-timing run` needs no libvirt"
        )

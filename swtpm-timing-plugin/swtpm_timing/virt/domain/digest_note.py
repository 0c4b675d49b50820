"""The note, in a running VM's XML, of the digest of its profile. A migration carries it."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing._support import formats
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.plugin import compiler

FORMAT = 1
# Outside `namespaces.PATTERN`: a note that was copied into a definition asks for nothing.
# Saved VMs hold this name, so it can never change.
_FAMILY = "urn:timed-swtpm:figures:"
NAMESPACE = f"{_FAMILY}{FORMAT}"
PREFIX = "figures"


def note(compiled: str, extensions_digest: str | None) -> str:
    """Return the element for compiled settings, as libvirt takes it: without its namespace."""
    header = compiler.header_of(compiled)
    running = Element("running", profile=header["profile"], digest=header["digest"])
    if "persona" in header:
        running.set("persona_digest", header["persona"])
    if extensions_digest:
        running.set("extensions_digest", extensions_digest)
    return ElementTree.tostring(running, encoding="unicode")


def noted(domain: Element) -> dict[str, str]:
    """Return the attributes of the note in a domain's XML, if it has one."""
    for node in domain.iterfind("metadata/*"):
        if ours := re.fullmatch(rf"{{{_FAMILY}([0-9]{{1,9}})}}running", node.tag):
            with blamed("the VM's note of its profile's digest"):
                formats.require_known(int(ours[1]), FORMAT)
            return node.attrib
    return {}


def require_same(arriving: Element, compiled: str, extensions_digest: str | None) -> None:
    """Refuse a VM that ran with other costs, persona or extensions under the same names."""
    here, there = compiler.header_of(compiled), noted(arriving)
    if there and there.get("persona_digest") != here.get("persona"):
        raise InputError(
            "the VM would arrive with another persona than it started with: give both hosts the "
            f"same profile {here['profile']}, and leave `persona` in its XML as it is"
        )
    if there.get("profile") != here["profile"]:
        return
    if there.get("digest") != here["digest"]:
        raise InputError(
            f"the destination has other figures for the profile {here['profile']} "
            f"({here['digest']}) than the VM runs with ({there.get('digest')}): give both hosts "
            "the same profile, and if the source's has changed, `swtpm-timing attach --live` it"
        )
    if there.get("extensions_digest") != extensions_digest:
        raise InputError(
            "the destination has other code for the VM's extensions than it started with: give "
            "both hosts the same files in /etc/swtpm-timing/extensions"
        )

"""The note, in a running VM's XML, of the figures that it runs with. A migration carries it."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing import table
from swtpm_timing.errors import InputError

# Outside `metadata.NAMESPACES_PATTERN`: a note that was copied into a definition asks for nothing.
NAMESPACE = "urn:timed-swtpm:figures:1"
PREFIX = "figures"


def note(compiled: str) -> str:
    """Return the element for a table, as libvirt takes it: without its namespace."""
    header = table.header_of(compiled)
    running = Element("running", profile=header["profile"], digest=header["digest"])
    return ElementTree.tostring(running, encoding="unicode")


def require_same(arriving: Element, compiled: str) -> None:
    """Refuse a VM that ran with other figures under the name of this table's profile."""
    here = table.header_of(compiled)
    there = arriving.find(f"metadata/{{{NAMESPACE}}}running")
    if there is None or there.get("profile") != here["profile"]:
        return
    if there.get("digest") != here["digest"]:
        raise InputError(
            f"the destination has other figures for the profile {here['profile']} "
            f"({here['digest']}) than the VM runs with ({there.get('digest')}): give both hosts "
            "the same profile, and if the source's has changed, `swtpm-timing attach --live` it"
        )

"""Adds the timing element to a defined VM, and takes it away."""

from xml.etree import ElementTree

import libvirt

from swtpm_timing.errors import InputError
from swtpm_timing.virt import connection, layout, metadata
from swtpm_timing.virt.metadata import Settings


def attach(domain: libvirt.virDomain, settings: Settings) -> None:
    """Give the VM these settings from its next start, if the hook would accept them."""
    _require_persistent(domain)
    metadata.profile_for(connection.definition(domain), settings.profile)
    timing = metadata.element(settings.profile, settings.options, settings.trace)
    # libvirt puts the element into the namespace itself.
    bare = ElementTree.Element("timing", timing.attrib)
    _set(domain, metadata.NAMESPACE, ElementTree.tostring(bare, encoding="unicode"))
    for namespace in _namespaces(domain) - {metadata.NAMESPACE}:
        _set(domain, namespace, None)


def detach(domain: libvirt.virDomain) -> bool:
    """Give the VM a stock TPM from its next start. Return whether it had asked for another."""
    _require_persistent(domain)
    namespaces = _namespaces(domain)
    for namespace in namespaces:
        _set(domain, namespace, None)
    if _namespaces(domain):
        raise InputError("<timing> is inside another element: remove it with `virsh edit`")
    return bool(namespaces)


def takes_effect(domain: libvirt.virDomain) -> str:
    """Say when a change to the VM's definition reaches its TPM."""
    if domain.isActive():
        return "once it has been shut down and started again (a reboot is not enough)"
    if domain.hasManagedSaveImage():
        return "once it has been resumed from its saved state, shut down and started again"
    return "from its next start"


def hook_is_missing(domain: libvirt.virDomain) -> bool:
    """Return True if it is certain that nothing would act on the VM's metadata."""
    root = connection.root_of(domain.connect())
    try:
        return root is not None and not layout.under(root, layout.HOOK).exists()
    except PermissionError:
        return False


def _require_persistent(domain: libvirt.virDomain) -> None:
    if not domain.isPersistent():
        raise InputError(
            f"{domain.name()} is transient, so it has no next start: "
            "edit the XML that it is created from, or `virsh define` it"
        )


def _namespaces(domain: libvirt.virDomain) -> set[str]:
    return set(map(metadata.namespace_of, metadata.candidates(connection.definition(domain))))


def _set(domain: libvirt.virDomain, namespace: str, xml: str | None) -> None:
    kind, scope = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_CONFIG
    domain.setMetadata(kind, xml, metadata.PREFIX, namespace, scope)

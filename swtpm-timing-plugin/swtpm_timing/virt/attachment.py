"""Adds the timing element to a defined VM, and takes it away."""

import libvirt

from swtpm_timing.errors import InputError
from swtpm_timing.plugin import extension_files
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.virt import connection, layout
from swtpm_timing.virt.domain import compiling, metadata, namespaces


def attach(domain: libvirt.virDomain, settings: Settings) -> None:
    """Give the VM these settings from its next start, if the hook would accept them."""
    require_persistent(domain)
    compiling.compile_for(connection.definition(domain), settings)
    compiling.manifest_for(connection.definition(domain), settings)
    element = metadata.without_namespace(settings)
    connection.set_metadata(domain, namespaces.NAMESPACE, namespaces.PREFIX, element)
    _remove(domain, _our_namespaces(domain) - {namespaces.NAMESPACE})


def detach(domain: libvirt.virDomain) -> bool:
    """Give the VM a stock TPM from its next start. Return whether it had asked for another."""
    require_persistent(domain)
    found = _our_namespaces(domain)
    _remove(domain, found)
    if _our_namespaces(domain):
        raise InputError("<timing> is inside another element: remove it with `virsh edit`")
    return bool(found)


def may_hold_extension_state(domain: libvirt.virDomain) -> bool:
    ours = namespaces.our_elements(connection.definition(domain))
    children = (child for element in ours for child in element.iterfind("{*}extension"))
    return any(child.get("name") != extension_files.ERASE for child in children)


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


def require_persistent(domain: libvirt.virDomain) -> None:
    if not domain.isPersistent():
        raise InputError(
            f"{domain.name()} is transient, so it has no next start: "
            "edit the XML that it is created from, or `virsh define` it"
        )


def _our_namespaces(domain: libvirt.virDomain) -> set[str]:
    return set(map(namespaces.of, namespaces.our_elements(connection.definition(domain))))


def _remove(domain: libvirt.virDomain, unwanted: set[str]) -> None:
    for namespace in unwanted:
        connection.set_metadata(domain, namespace, namespaces.PREFIX, None)

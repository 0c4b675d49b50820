"""Adds the timing element to a defined VM, and takes it away."""

import os
from dataclasses import replace
from xml.etree import ElementTree

import libvirt

from swtpm_timing.errors import Error, InputError
from swtpm_timing.plugin import compiler, extension_files
from swtpm_timing.virt import connection, layout, status
from swtpm_timing.virt.domain import digest_note, metadata, tables
from swtpm_timing.virt.domain.metadata import Settings


def attach(domain: libvirt.virDomain, settings: Settings) -> None:
    """Give the VM these settings from its next start, if the hook would accept them."""
    require_persistent(domain)
    tables.compile_for(connection.definition(domain), settings)
    metadata.manifest_for(connection.definition(domain), settings)
    _set(domain, metadata.NAMESPACE, _bare_xml(settings))
    for namespace in _namespaces(domain) - {metadata.NAMESPACE}:
        _set(domain, namespace, None)


def attach_live(domain: libvirt.virDomain, settings: Settings) -> Settings:
    """Change a timed, running VM from its next command on. Return the settings that it now has.

    Its trace and its bus are those that it started with. Its running XML is changed too, so that
    a save or a migration carries the change.
    """
    before = settings_of(domain, live=True)
    assert before, "a live VM has settings"
    if settings.trace and not before.trace:
        raise InputError("a trace cannot begin while the VM runs: use `top`, or restart the VM")
    if settings.extensions not in ((), before.extensions):
        raise InputError("extensions cannot change while the VM runs: leave out --live")
    settings = replace(
        before, profile=settings.profile, options=settings.options, faults=settings.faults
    )
    running = connection.definition(domain, as_running=True)
    compiled = tables.compile_for(running, settings)
    note = digest_note.note(compiled, digest_note.noted(running).get("extensions_digest"))
    files = status.files_of(domain)
    if not os.access(files.folder, os.W_OK):
        raise Error(f"changing a running VM writes to {files.folder}: use sudo")
    if not compiler.same_plugin_reads(files.table.read_text("utf-8"), compiled):
        raise Error(
            f"{domain.name()} started under another release of swtpm-timing, whose plugin cannot"
            " take this change: leave out --live, then shut the VM down and start it"
        )
    _set(domain, metadata.NAMESPACE, _bare_xml(settings), libvirt.VIR_DOMAIN_AFFECT_LIVE)
    _set(domain, digest_note.NAMESPACE, note, libvirt.VIR_DOMAIN_AFFECT_LIVE)
    tables.publish(files.table, compiled)
    return settings


def settings_of(domain: libvirt.virDomain, *, live: bool) -> Settings | None:
    """Return the settings of the VM's next start or, if `live`, of its timed run."""
    settings = metadata.parse(connection.definition(domain, as_running=live))
    if live and not (settings and status.of(domain).live):
        raise InputError(
            f"{domain.name()} is not running with a profile, and the plugin cannot join a running"
            " swtpm: attach one without --live (`instant` costs nothing), then start the VM"
        )
    return settings


def detach(domain: libvirt.virDomain) -> bool:
    """Give the VM a stock TPM from its next start. Return whether it had asked for another."""
    require_persistent(domain)
    namespaces = _namespaces(domain)
    for namespace in namespaces:
        _set(domain, namespace, None)
    if _namespaces(domain):
        raise InputError("<timing> is inside another element: remove it with `virsh edit`")
    return bool(namespaces)


def may_hold_extension_state(domain: libvirt.virDomain) -> bool:
    children = connection.definition(domain).iterfind("metadata/{*}timing/{*}extension")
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


def _namespaces(domain: libvirt.virDomain) -> set[str]:
    return set(map(metadata.namespace_of, metadata.candidates(connection.definition(domain))))


def _bare_xml(settings: Settings) -> str:
    """libvirt puts the elements into the namespace itself."""
    timing = settings.element()
    for node in timing.iter():
        node.tag = node.tag.rpartition("}")[2]
    return ElementTree.tostring(timing, encoding="unicode")


def _set(
    domain: libvirt.virDomain,
    namespace: str,
    xml: str | None,
    scope: int = libvirt.VIR_DOMAIN_AFFECT_CONFIG,
) -> None:
    prefix = digest_note.PREFIX if namespace == digest_note.NAMESPACE else metadata.PREFIX
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml, prefix, namespace, scope)

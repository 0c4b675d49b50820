"""Gives a VM its timing element, from its next start or at once, and takes it away.

A change is three writes: the element in the running XML, the digest beside it, and the compiled
settings that the plugin reads. One change is made at a time. The compiled settings are written
under another name first and renamed last, so while that file exists the change can be undone.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import libvirt

from swtpm_timing import profiles
from swtpm_timing._support import lifetime, outfile
from swtpm_timing.errors import Error, InputError
from swtpm_timing.launch import compiler, extension_files
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.virt import connection, layout, metadata, namespaces, status
from swtpm_timing.virt.layout import VmFiles

_STATE_FOOTER = b"swtpm-timing extension state "  # preload/extension/state.c writes it


def check(domain: libvirt.virDomain, settings: Settings) -> None:
    """Raise unless the hook would accept these settings at the VM's next start."""
    _require_persistent(domain)
    metadata.texts_for(connection.definition(domain), settings, profiles.find(settings.profile))


def attach(domain: libvirt.virDomain, settings: Settings) -> None:
    """Give the VM settings that have passed `check`, from its next start."""
    element = metadata.without_namespace(settings)
    connection.set_metadata(domain, namespaces.NAMESPACE, namespaces.PREFIX, element)
    _remove(domain, _our_namespaces(domain) - {namespaces.NAMESPACE})


def detach(domain: libvirt.virDomain, *, force: bool = False) -> bool:
    """Give the VM a stock TPM from its next start. Return whether it had a profile."""
    _require_persistent(domain)
    found = _our_namespaces(domain)
    if found and not force and may_hold_extension_state(domain):
        raise Error(
            f"{domain.name()}'s TPM may hold an extension's keys. Stock swtpm destroys them on a"
            " TPM 2.0, and cannot open such a TPM 1.2.\n"
            "To keep them at stock speed, attach --profile instant. To remove them, attach"
            " --extension erase and start the VM once.\n"
            "If you have done that and the state is encrypted or out of reach, add --force"
        )
    _remove(domain, found)
    if _our_namespaces(domain):
        raise InputError("<timing> is inside another element: remove it with `virsh edit`")
    return bool(found)


def kept_from(domain: libvirt.virDomain, profile: str) -> Settings:
    """Return the defaults for a new profile, except where a default would lock the VM's data up.

    Its disk may be sealed to something that a persona lacks, or to an extension's keys.
    """
    definition = connection.definition(domain)
    extensions = _without_erase(metadata.extensions_in(definition))
    return Settings(
        profile,
        Options(persona=False if metadata.persona_is_off(definition) else None),
        extensions=extensions if extensions and may_hold_extension_state(domain) else (),
    )


def may_hold_extension_state(domain: libvirt.virDomain) -> bool:
    """Look into the TPM's state if it can be read. Otherwise go by the VM's extensions."""
    definition = connection.definition(domain)
    current = connection.definition(domain, as_running=True) if domain.isActive() else None
    if domain.hasManagedSaveImage():
        current = ElementTree.fromstring(domain.managedSaveGetXMLDesc())
    if current is not None and _without_erase(metadata.extensions_in(current)):
        return True  # They can store state at any moment.
    root = connection.root_of(domain.connect())
    is_elsewhere = os.geteuid() != 0 or connection.is_session(domain.connect())
    parts = {part.tag for part in definition.iterfind("devices/tpm/backend/*")}
    if not root or is_elsewhere or parts & {"encryption", "source"}:
        return bool(metadata.extensions_in(definition))
    states = (layout.under(root, layout.TPM_STATES) / domain.UUIDString()).glob("*/*.permall")
    return any(_STATE_FOOTER in state.read_bytes() for state in states)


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


def _without_erase(extensions: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in extensions if name != extension_files.ERASE)


def _require_persistent(domain: libvirt.virDomain) -> None:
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


@contextlib.contextmanager
def locked(files: VmFiles) -> Iterator[None]:
    """Keep out other changes to this VM's running XML and compiled settings."""
    try:
        lock = os.open(files.lock, os.O_WRONLY | os.O_CREAT, 0o600)
    except PermissionError:
        raise Error(f"changing a running VM writes to {files.folder}: use sudo") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def change(domain: libvirt.virDomain, amend: Callable[[Settings], Settings]) -> Settings:
    """Give a timed VM `amend` of its present settings from its next command on, and return those.

    Its running XML is changed too, so that a save or a migration carries the change.
    """
    files = status.files_of(domain)
    if not (found := status.of(domain)).live or not found.counters:
        raise _not_timed(domain)
    with locked(files):
        running = connection.definition(domain, as_running=True)
        if not (before := metadata.parse(running)):
            raise _not_timed(domain)
        settings = _changeable_part(before, amend(before))
        profile = profiles.find(settings.profile, connection.root_of(domain.connect()) or Path("/"))
        compiled = metadata.compile_for(running, settings, profile)
        in_force = files.settings.read_text("utf-8")
        if found.counters.revision != compiler.REVISION:
            raise Error(
                f"{domain.name()} started under another release of swtpm-timing, whose plugin"
                " cannot take this change: leave out --live, then shut the VM down and start it"
            )
        if len({compiler.header_of(text).get("persona") for text in (in_force, compiled)}) > 1:
            raise _persona_differs(domain, settings, found.counters.persona)
        extensions = metadata.noted_digests(running).get("extensions_digest")
        uri, uuid = domain.connect().getURI(), domain.UUIDString()

        def put_back() -> None:
            if files.next_settings.exists():
                with connection.connect(uri) as own:  # A connection cannot be shared with a child.
                    _set_xml(own.lookupByUUIDString(uuid), before, in_force, extensions)
                files.next_settings.unlink()

        with lifetime.on_failure(put_back):
            outfile.write(files.next_settings, compiled.encode(), 0o644)
            _set_xml(domain, settings, compiled, extensions)
            files.next_settings.replace(files.settings)
    return settings


def _not_timed(domain: libvirt.virDomain) -> InputError:
    return InputError(
        f"{domain.name()} is not running with a profile, and the plugin cannot join a running"
        " swtpm: attach one without --live (`instant` costs nothing), then start the VM"
    )


def _persona_differs(domain: libvirt.virDomain, asked: Settings, running: str | None) -> InputError:
    if running:
        cause = f"{domain.name()} runs with another persona than these settings ask for"
        advice = "To switch chips in a running VM, start it with --no-persona"
    else:
        cause = f"{domain.name()} runs without the persona of {asked.profile}"
        advice = "Add --no-persona to change only its timing"
    return InputError(f"{cause}, and a persona cannot change while the VM runs. {advice}")


def _changeable_part(before: Settings, asked: Settings) -> Settings:
    if asked.trace and not before.trace:
        raise InputError("a trace cannot begin while the VM runs: use `top`, or restart the VM")
    if asked.extensions not in ((), before.extensions):
        raise InputError("extensions cannot change while the VM runs: leave out --live")
    for name, _ in asked.options.others.items() ^ before.options.others.items():
        if name != "persona":  # `change` compares the personas themselves.
            raise InputError(f"{name} cannot change while the VM runs: leave out --live")
    return replace(before, profile=asked.profile, options=asked.options, faults=asked.faults)


def _set_xml(
    domain: libvirt.virDomain, settings: Settings, compiled: str, extensions: str | None
) -> None:
    # The element keeps its version, so that one write replaces it. Version 1 spells a persona out.
    namespace = namespaces.of(
        namespaces.our_elements(connection.definition(domain, as_running=True))[0]
    )
    if namespace == namespaces.VERSION_1:
        settings = settings.with_options({"persona": "persona" in compiler.header_of(compiled)})
    element = metadata.without_namespace(settings)
    connection.set_metadata(domain, namespace, namespaces.PREFIX, element, live=True)
    note = metadata.digest_note(compiled, extensions)
    connection.set_metadata(domain, metadata.NOTE_NAMESPACE, metadata.NOTE_PREFIX, note, live=True)

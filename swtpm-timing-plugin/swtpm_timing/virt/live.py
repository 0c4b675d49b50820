"""Changes the settings of a running VM, whole or not at all.

A change is three writes: the element in the running XML, the digest beside it, and the compiled
settings that the plugin reads. One change is made at a time. The compiled settings are written
under another name first and renamed last, so while that file exists the change can be undone.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import libvirt

from swtpm_timing._support import outfile, undo
from swtpm_timing.errors import Error, InputError
from swtpm_timing.plugin import compiler
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.virt import connection, status
from swtpm_timing.virt.domain import compiling, digest_note, metadata, namespaces
from swtpm_timing.virt.layout import VmFiles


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
        compiled, in_force = (
            compiling.compile_for(running, settings),
            files.settings.read_text("utf-8"),
        )
        is_too_new = compiler.revision_of(compiled) > found.counters.revision
        if is_too_new or not compiler.same_plugin_reads(in_force, compiled):
            raise Error(
                f"{domain.name()} started under another release of swtpm-timing, whose plugin"
                " cannot take this change: leave out --live, then shut the VM down and start it"
            )
        if len({compiler.header_of(text).get("persona") for text in (in_force, compiled)}) > 1:
            raise InputError(
                f"{domain.name()} runs with another persona than that of {settings.profile}, and a"
                " persona cannot change while the VM runs: leave out --live"
            )
        extensions = digest_note.noted(running).get("extensions_digest")
        uri, uuid = domain.connect().getURI(), domain.UUIDString()

        def put_back() -> None:
            if files.next_settings.exists():
                with connection.connect(uri) as own:  # A connection cannot be shared with a child.
                    _set_xml(own.lookupByUUIDString(uuid), before, in_force, extensions)
                files.next_settings.unlink()

        with undo.on_failure(put_back):
            outfile.write(files.next_settings, compiled.encode(), 0o644)
            _set_xml(domain, settings, compiled, extensions)
            files.next_settings.replace(files.settings)
    return settings


def _not_timed(domain: libvirt.virDomain) -> InputError:
    return InputError(
        f"{domain.name()} is not running with a profile, and the plugin cannot join a running"
        " swtpm: attach one without --live (`instant` costs nothing), then start the VM"
    )


def _changeable_part(before: Settings, asked: Settings) -> Settings:
    if asked.trace and not before.trace:
        raise InputError("a trace cannot begin while the VM runs: use `top`, or restart the VM")
    if asked.extensions not in ((), before.extensions):
        raise InputError("extensions cannot change while the VM runs: leave out --live")
    for name, _ in asked.other_options.items() ^ before.other_options.items():
        raise InputError(f"{name} cannot change while the VM runs: leave out --live")
    return replace(before, profile=asked.profile, options=asked.options, faults=asked.faults)


def _set_xml(
    domain: libvirt.virDomain, settings: Settings, compiled: str, extensions: str | None
) -> None:
    element = metadata.without_namespace(settings)
    connection.set_metadata(domain, namespaces.NAMESPACE, namespaces.PREFIX, element, live=True)
    note = digest_note.note(compiled, extensions)
    connection.set_metadata(domain, digest_note.NAMESPACE, digest_note.PREFIX, note, live=True)

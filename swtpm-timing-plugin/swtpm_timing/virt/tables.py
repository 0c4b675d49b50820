"""Turns a VM's settings into the table that its plugin reads."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing import table
from swtpm_timing.virt import metadata
from swtpm_timing.virt.metadata import Settings


def compile_for(domain: Element, settings: Settings) -> str:
    """Return the table, if this domain has a TPM that these settings can apply to."""
    profile = metadata.profile_for(domain, settings.profile)
    for fault in settings.faults:
        fault.require_version(metadata.tpm_version(domain) or "")
    return table.compile_table(
        profile,
        settings.options,
        settings.faults,
        bus_ms=settings.bus_ms or 0.0,
        trace_mib=settings.trace_mib,
    )


def publish(path: Path, compiled: str) -> None:
    """Put a table in place by renaming, since a running plugin may look at any moment."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(compiled, encoding="utf-8")
        draft.chmod(0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

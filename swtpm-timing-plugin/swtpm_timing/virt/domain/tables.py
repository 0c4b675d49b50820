"""Turns a VM's settings into the table that its plugin reads."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing.plugin import compiler
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.domain.metadata import Settings

BUS_MS = {"qemu": 1.2}
"""What the virtual bus and Linux's driver add to a command, by the domain's type.

`./run bench bus` measures it. "qemu" is TCG; KVM has not been measured.
"""


def compile_for(domain: Element, settings: Settings) -> str:
    """Return the table, if this domain has a TPM that these settings can apply to."""
    profile = metadata.profile_for(domain, settings.profile)
    bus_ms = BUS_MS.get(domain.get("type", ""), 0.0)
    return compiler.compile_settings(
        profile,
        settings.options,
        settings.faults,
        tpm_version=metadata.tpm_version(domain),
        bus_ms=bus_ms if settings.bus_ms is None else settings.bus_ms,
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

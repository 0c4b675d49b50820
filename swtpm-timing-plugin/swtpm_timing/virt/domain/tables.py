"""Turns a VM's settings into the table that its plugin reads."""

from xml.etree.ElementTree import Element

from swtpm_timing.plugin import compiler
from swtpm_timing.profiles import Profile
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.domain.metadata import Settings

BUS_MS = {"qemu": 1.2}
"""What the virtual bus and Linux's driver add to a command, by the domain's type.

`./run bench bus` measures it. "qemu" is TCG; KVM has not been measured.
"""


def compile_for(domain: Element, settings: Settings, profile: Profile | None = None) -> str:
    """Return the table, if this domain has a TPM that these settings can apply to."""
    profile = profile or metadata.profile_for(domain, settings.profile)
    bus_ms = BUS_MS.get(domain.get("type", ""), 0.0)
    return compiler.compile_settings(
        profile,
        settings.options,
        settings.faults,
        tpm_version=metadata.tpm_version(domain),
        bus_ms=bus_ms if settings.bus_ms is None else settings.bus_ms,
        trace_mib=settings.trace_mib,
    )

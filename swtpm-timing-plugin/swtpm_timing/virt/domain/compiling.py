"""Checks a VM's settings against the VM, and compiles them for its plugin."""

from dataclasses import replace
from xml.etree.ElementTree import Element

from swtpm_timing import profiles
from swtpm_timing._support.accounts import Account
from swtpm_timing.errors import InputError
from swtpm_timing.plugin import compiler, extension_files
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.virt.domain.metadata import tpm_version

BUS_MS = {"qemu": 1.2}
"""What the virtual bus and Linux's driver add to a command, by the domain's type.

`./run bench bus` measures it. "qemu" is TCG; KVM has not been measured.
"""


def compile_for(
    domain: Element, settings: Settings, profile: profiles.Profile | None = None
) -> str:
    """Return the compiled settings. `profile` is the one that they name, if it has been read."""
    profile = profile or profiles.find(settings.profile)
    if tpm_version(domain) is None:
        raise InputError(
            f"the VM has no emulated TPM for the profile {profile.name} to time: add <tpm><backend"
            f" type='emulator' version='{profile.tpm_version or '2.0'}'/></tpm> to its devices"
        )
    if settings.bus_ms is None:
        settings = replace(settings, bus_ms=BUS_MS.get(domain.get("type", ""), 0.0))
    return compiler.compile_settings(profile, settings, tpm_version(domain))


def manifest_for(domain: Element, settings: Settings, user: Account | None = None) -> str | None:
    """Return the manifest of the VM's extensions, if it has any, once they load as `user`."""
    if not settings.extensions:
        return None
    for name in set(settings.extensions) - {extension_files.ERASE}:
        extension_files.find(name)  # refuses a path
    return extension_files.manifest(settings.extensions, tpm_version(domain) or "", user)

"""Checks and compiles a VM's element, when the cache does not have it."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing._support.accounts import Account
from swtpm_timing.virt import layout
from swtpm_timing.virt.domain import metadata, tables


def compile_element(domain: Element) -> tuple[tuple[str, bool, str | None], list[Path]]:
    """Return what `cache.compiled` does, and the files from which the profile was read."""
    settings = metadata.parse(domain)
    assert settings, "the hook has seen an element of ours"
    profile = metadata.profile_for(domain, settings.profile)
    table = tables.compile_for(domain, settings, profile)
    user = Account.of(layout.swtpm_account()) if os.geteuid() == 0 else None
    manifest = metadata.manifest_for(domain, settings, user)
    return (table, settings.trace, manifest), [one.path for one in profile.lineage if one.path]

"""Keeps compiled settings, so that a profile is not read again at each start of a VM.

An entry is used only for the same XML, and only while the profile's files, the folders that could
hold another file of that name, and this package are all unchanged.
"""

import marshal
import time
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing._support import file_cache, paths
from swtpm_timing.virt import layout
from swtpm_timing.virt.domain import namespaces

Compiled = tuple[str, bool, str | None]
"""The compiled settings, whether they ask for a trace, and the extensions' manifest."""


def compiled(domain: Element, run_folder: Path) -> Compiled:
    """Return what the VM's element compiles to, or raise why it cannot be used."""
    request = _request(domain)
    folder = str(run_folder / ".compiled")
    if cached := file_cache.get(folder, request):
        text, is_traced = marshal.loads(cached)
        return text, is_traced, None

    from swtpm_timing import profiles
    from swtpm_timing.profiles.store import inputs_of
    from swtpm_timing.virt.domain import compiling, metadata

    began_ns = time.time_ns()
    settings = metadata.parse(domain)
    assert settings, "the hook has seen an element of ours"
    profile = profiles.find(settings.profile)
    text = compiling.compile_for(domain, settings, profile)
    manifest = compiling.manifest_for(domain, settings, layout.swtpm_user())
    if not manifest:  # Extensions are loaded at every start, so that a broken one stops it.
        layout.make_folder(run_folder)
        cached = marshal.dumps((text, settings.trace))
        file_cache.put(folder, request, cached, inputs_of(profile), began_ns)
    return text, settings.trace, manifest


def _request(domain: Element) -> str:
    """Return all of the XML on which the result depends."""
    top = domain.findall("metadata/*")
    ours = [
        (node in top, [(one.tag, one.attrib, one.text, len(one)) for one in node.iter()])
        for node in namespaces.our_elements(domain)
    ]
    backends = [backend.attrib for backend in domain.iterfind("devices/tpm/backend")]
    return repr((str(paths.PACKAGE), domain.get("type"), backends, ours))

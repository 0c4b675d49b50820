"""Keeps compiled settings, so that a profile is not read again at each start of a VM.

An entry is used only for the same XML, and only while the profile's files, the folders that could
hold another file of that name, and this package are all unchanged.
"""

import contextlib
import marshal
import os
import time
import zlib
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing._support import paths
from swtpm_timing.virt import layout
from swtpm_timing.virt.domain import namespaces

Compiled = tuple[str, bool, str | None]
"""The compiled settings, whether they ask for a trace, and the extensions' manifest."""

_MAX_ENTRIES = 256
# A file that changed this recently could change again and keep its time stamps.
_SETTLED_NS = 2 * 10**9


def compiled(domain: Element, run_folder: Path) -> Compiled:
    """Return what the VM's element compiles to, or raise why it cannot be used."""
    request = _request(domain)
    entry = run_folder / ".compiled" / str(zlib.crc32(request.encode()) % _MAX_ENTRIES)
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
        kept_request, stamps, text, is_traced = marshal.loads(entry.read_bytes())
        if kept_request == request and all(_stamp(path) == stamps[path] for path in stamps):
            return text, is_traced, None

    from swtpm_timing import profiles
    from swtpm_timing._support import outfile
    from swtpm_timing.virt.domain import compiling, metadata

    began_ns = time.time_ns()
    settings = metadata.parse(domain)
    assert settings, "the hook has seen an element of ours"
    profile = profiles.find(settings.profile)
    text = compiling.compile_for(domain, settings, profile)
    manifest = compiling.manifest_for(domain, settings, layout.swtpm_user())
    files = [one.path for one in profile.lineage if one.path]
    inputs = (*files, *(file.parent for file in files), *paths.PROFILE_FOLDERS, paths.PRICE_LIBRARY)
    stamps = {str(path): _stamp(str(path)) for path in inputs}
    # Extensions are loaded at every start, so that a broken one stops it.
    if not manifest and all(not one or one[0] < began_ns - _SETTLED_NS for one in stamps.values()):
        layout.make_folder(entry.parent)
        outfile.write(entry, marshal.dumps((request, stamps, text, settings.trace)), 0o600)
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


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        return None
    return facts.st_ctime_ns, facts.st_dev, facts.st_ino, facts.st_size

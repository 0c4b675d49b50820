"""Keeps compiled settings, so that a profile is not read again at each start of a VM.

An entry is used only for the same XML, and only while the profile's files, the folders that could
hold another file of that name, and this package are all unchanged.
"""

import marshal
import os
import stat
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

from swtpm_timing._support import paths
from swtpm_timing.virt import layout, namespaces

_MAX_ENTRIES = 1021
# A file that changed this recently could change again and keep its time stamps.
_SETTLED_NS = 2 * 10**9


def compiled(domain: Element, run_folder: Path) -> tuple[dict[str, str], bool]:
    """Return the texts of the VM's files, by their names in `VmFiles`, and whether it is traced."""
    request = _request(domain)
    entry = run_folder / ".compiled" / str(zlib.crc32(request.encode()) % _MAX_ENTRIES)
    with suppress(OSError, EOFError, ValueError, TypeError):
        _require_private(entry.parent)
        cached_request, stamps, texts, is_traced = marshal.loads(entry.read_bytes())
        if cached_request == request and stamps == _stamps(stamps):
            return texts, is_traced

    from swtpm_timing import profiles
    from swtpm_timing._support import outfile
    from swtpm_timing.errors import Error
    from swtpm_timing.profiles.store import inputs_of
    from swtpm_timing.virt import metadata

    settled_ns = time.time_ns() - _SETTLED_NS
    settings = metadata.parse(domain)
    assert settings, "the hook has seen an element of ours"
    profile = profiles.find(settings.profile)
    texts = metadata.texts_for(domain, settings, profile, layout.swtpm_user())
    with suppress(OSError, Error):
        stamps = _stamps([*map(str, inputs_of(profile))])
        # Extensions are loaded at every start, so that a broken one stops it.
        if not settings.extensions and all(stamp[0] < settled_ns for stamp in stamps.values()):
            layout.make_folder(run_folder)
            entry.parent.mkdir(0o700, exist_ok=True)
            _require_private(entry.parent)
            outfile.write(entry, marshal.dumps((request, stamps, texts, settings.trace)), 0o600)
    return texts, settings.trace


def _request(domain: Element) -> str:
    """Return all of the XML on which the result depends."""
    top = domain.findall("metadata/*")
    ours = [
        (node in top, [(one.tag, one.attrib, one.text, len(one)) for one in node.iter()])
        for node in namespaces.our_elements(domain)
    ]
    backends = [
        (backend.attrib, [one.tag for one in backend.iterfind("active_pcr_banks/*")])
        for backend in domain.iterfind("devices/tpm/backend")
    ]
    return repr((str(paths.PACKAGE), domain.get("type"), backends, ours))


def _require_private(folder: Path) -> None:
    facts = folder.lstat()
    if facts.st_uid != os.geteuid() or facts.st_mode & ~stat.S_ISGID != stat.S_IFDIR | 0o700:
        raise PermissionError(folder)


def _stamps(names: Collection[str]) -> dict[str, tuple[int, ...]]:
    stamps: dict[str, tuple[int, ...]] = dict.fromkeys(names, (0,))
    for name in names:
        with suppress(FileNotFoundError):
            facts = Path(name).stat()
            stamps[name] = facts.st_ctime_ns, facts.st_dev, facts.st_ino, facts.st_size
    return stamps

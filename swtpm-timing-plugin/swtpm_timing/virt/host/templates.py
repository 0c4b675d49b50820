"""Fills this installation's paths into the hook and the confinement rules."""

import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from swtpm_timing._support import paths
from swtpm_timing.virt import layout
from swtpm_timing.virt.domain import namespaces


def render(template: str, quote: Callable[[str], str], python: Path | None = None) -> bytes:
    """Return a file of `libvirt/`, with each `@NAME@` replaced by `quote` of its value."""
    values = {
        "HOOK": layout.HOOK,
        "HOOK_DRAFT": layout.DRAFTS[layout.HOOK],
        "INTERPRETER": Path(sys.executable).resolve(),
        "LIBRARY": layout.LIBRARY,
        "NAMESPACES": namespaces.PATTERN,
        "PACKAGE": paths.PACKAGE,
        "PACKAGE_LIBRARY": paths.PRELOAD_LIBRARY,
        "PREFIX": Path(sys.prefix).resolve(),
        "PYTHON": python or sys.executable,
        "RUN": layout.RUN,
        "SAVE_WATCHER": paths.SAVE_WATCHER,
        "SESSION_RUN": layout.SESSION_RUN,
        "SESSION_TRACES": layout.SESSION_TRACES,
        "STANDARD_LIBRARY": sysconfig.get_path("stdlib"),
        "TRACES": layout.TRACES,
        "WRAPPER": layout.WRAPPER,
        "WRAPPER_DRAFT": layout.DRAFTS[layout.WRAPPER],
    }
    text = (paths.DATA / "libvirt" / template).read_text()
    return re.sub(r"@([A-Z_]+)@", lambda name: quote(str(values[name[1]])), text).encode()

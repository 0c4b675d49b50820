"""Finds the stock swtpm, in front of which a host may have our wrapper."""

import os
import shutil
from pathlib import Path

from swtpm_timing.errors import Error

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def swtpm() -> str:
    """Return the program that the wrapper stands in front of."""
    swtpm = shutil.which("swtpm", path=SYSTEM_PATH)
    if swtpm is None:
        raise Error("swtpm is not installed: install the packages swtpm and swtpm-tools")
    return swtpm


def past_wrapper(program: str) -> str:
    """Return the stock swtpm if `program` is the wrapper, a script that no plugin can load into."""
    found = shutil.which(program)
    is_wrapper = found and os.access(found, os.R_OK) and is_ours(Path(found))
    return swtpm() if is_wrapper else program


def is_ours(script: Path) -> bool:
    with script.open("rb") as start:
        return b"\n# Installed by swtpm-timing" in start.read(100)

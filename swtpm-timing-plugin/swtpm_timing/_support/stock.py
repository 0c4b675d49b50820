"""Finds the stock swtpm, in front of which a host may have our wrapper."""

import os
import shutil
from pathlib import Path

from swtpm_timing.errors import Error

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_MAX_WRAPPER_BYTES = 1 << 20


def swtpm() -> str:
    """Return the program that the wrapper runs."""
    swtpm = shutil.which("swtpm", path=SYSTEM_PATH)
    if swtpm is None:
        raise Error("swtpm is not installed: install the packages swtpm and swtpm-tools")
    return swtpm


def past_wrapper(program: str) -> str:
    """Return the stock swtpm if `program` is the wrapper, into which no plugin can load."""
    found = shutil.which(program)
    is_wrapper = found and os.access(found, os.R_OK) and is_ours(Path(found))
    return swtpm() if is_wrapper else program


def is_ours(program: Path) -> bool:
    """Return whether a program is our hook, wrapper or shim, of any release."""
    with program.open("rb") as file:
        return b"\n# Installed by swtpm-timing" in file.read(_MAX_WRAPPER_BYTES)


def system_tool(name: str) -> str:
    """Return an administrator's program, which an ordinary user's PATH may lack."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), SYSTEM_PATH]))
    if found is None:
        raise Error(f"{name} is needed on this host, and is not installed")
    return found

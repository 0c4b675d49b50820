"""Our policy module and the labels of our files. On a host without SELinux this does nothing."""

import time
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.system import system_tool
from swtpm_timing.errors import Error

MODULE = "swtpm_timing"

_SWITCH = Path("/sys/fs/selinux/enforce")
_LOCK_TIMEOUT_S = 300


def is_enabled() -> bool:
    return _SWITCH.exists()


def is_loaded() -> bool:
    return MODULE in _semodule("--list-modules").split()


def load(module: Path) -> None:
    if is_enabled():
        _semodule("--install", module)


def unload() -> None:
    """Remove the module. Unlike listing, this waits for a load that is still under way."""
    if is_enabled():
        try:
            _semodule("--remove", MODULE)
        except Error:
            if is_loaded():
                raise


def relabel(*paths: Path) -> None:
    """Give those of `paths` that exist, and all under them, the labels that the policy names."""
    existing = [path for path in paths if path.exists()]
    if existing and is_enabled():
        processes.output([system_tool("restorecon"), "-R", *existing])


def _semodule(*arguments: str | Path) -> str:
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        try:
            return processes.output([system_tool("semodule"), *arguments])
        except Error as error:
            # semodule waits only five seconds for another change to the policy.
            if "transaction lock" not in str(error) or time.monotonic() > deadline:
                raise

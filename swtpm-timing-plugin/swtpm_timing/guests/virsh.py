"""virsh, as a user would call it."""

from pathlib import Path

from swtpm_timing._support import processes

_TIMEOUT_S = 180


def virsh(uri: str, verb: str, *arguments: str | Path) -> str:
    """Run one command and return what it prints."""
    command = ["virsh", "--quiet", "--connect", uri, verb, *arguments]
    return processes.output(command, title=f"virsh {verb}", timeout_s=_TIMEOUT_S)

"""virsh, as a user would call it."""

import subprocess
from pathlib import Path

from swtpm_timing.errors import Error
from swtpm_timing.guests import steps

_TIMEOUT_S = 180


def virsh(uri: str, verb: str, *arguments: str | Path) -> str:
    """Run one command and return what it prints."""
    try:
        done = subprocess.run(
            ["virsh", "--quiet", "--connect", uri, verb, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Error(f"virsh {verb} did not return within {_TIMEOUT_S} s") from None
    if done.returncode:
        raise Error(f"virsh {verb} failed:\n{steps.tail(done.stderr)}")
    return done.stdout

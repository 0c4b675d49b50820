"""Runs the programs that build an image, so that none of them can outlive the build."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from swtpm_timing._support.messages import Progress, tail
from swtpm_timing.errors import Error

# Put before a command, ends it when this process ends, even by SIGKILL.
KILLED_WITH_PARENT = ("setpriv", "--pdeathsig=KILL")

_REPORT_EVERY_S = 15

# A step has its own processes and mounts. When the first of those processes ends, the kernel ends
# all others, even daemons that a package started, and drops the mounts.
_CONTAINED = (
    *KILLED_WITH_PARENT,
    *("unshare", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'trap "exit 1" TERM; "$@" & wait $!', "step"),
)


def run(title: str, command: Sequence[str | Path], progress: Progress) -> None:
    """Run one step. Its output is shown only if it fails."""
    progress(title)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [*_CONTAINED, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            umask=0o022,
        )
        try:
            while not _ended(process, _REPORT_EVERY_S):
                progress(f"{title}: {time.monotonic() - start:.0f} s so far")
        finally:
            while process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                _ended(process, 1)
        if process.returncode:
            log.seek(0)
            raise Error(f"{title} failed:\n{tail(log.read())}")


def _ended(process: "subprocess.Popen[bytes]", within_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(within_s)
    return process.returncode is not None

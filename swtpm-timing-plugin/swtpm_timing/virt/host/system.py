"""Runs the host's tools for administration."""

import os
import shlex
import subprocess

from swtpm_timing._support.stock import SYSTEM_PATH
from swtpm_timing.errors import Error


def run(command: list[str]) -> str:
    """Return what the command prints, or fail with its complaint."""
    environment = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), SYSTEM_PATH])}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise Error(f"{command[0]} is needed on this host, and is not installed") from None
    if done.returncode:
        raise Error(f"`{shlex.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout

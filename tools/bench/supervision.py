"""What `exec --tpm` costs a program: a file call, a build, and its own start."""

import subprocess
import sys
import time
from statistics import median

from tools.bench.long_traces import CHIP
from tools.bench.recording import COMMAND
from tools.bench.result import Result
from tools.chroots.tree import SOURCE

_EXEC = (COMMAND, "exec", "--tpm", "--profile", CHIP, "--")
_START_S = 1.0  # what release 0.1.0 took
_FILE_CALL = """
import os, statistics, time
times = []
for _ in range(20000):
    start = time.perf_counter(); os.stat("/etc/passwd"); times.append(time.perf_counter() - start)
print(statistics.median(times) * 1e6)
"""
_BUILD = """
import subprocess, sys, tempfile, time
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    for line in (["meson", "setup", folder, sys.argv[1]], ["ninja", "-C", folder]):
        subprocess.run(line, stdout=subprocess.DEVNULL, check=True)
    print(time.perf_counter() - start)
"""


def run() -> list[Result]:
    plain_us, us = (_printed(before, _FILE_CALL) for before in ((), _EXEC))
    plain_s, build_s = (min(_printed(before, _BUILD) for _ in range(2)) for before in ((), _EXEC))
    start_s = median(_whole_s() for _ in range(9))
    return [
        Result("a file call", plain_us, us, "us", "<= +10", us <= plain_us + 10),
        Result(
            "a build of this project", plain_s, build_s, "s", "<= +10%", build_s <= 1.1 * plain_s
        ),
        Result(
            "exec --tpm -- tpm2_getrandom",
            None,
            start_s,
            "s",
            f"<= {_START_S}",
            start_s <= _START_S,
        ),
    ]


def _printed(before: tuple[str, ...], code: str) -> float:
    """`exec` ends with status 1, since these programs send no command."""
    line = [*before, sys.executable, "-c", code, str(SOURCE)]
    return float(subprocess.run(line, capture_output=True, check=False).stdout)


def _whole_s() -> float:
    start = time.perf_counter()
    subprocess.run([*_EXEC, "tpm2_getrandom", "4"], capture_output=True, check=True)
    return time.perf_counter() - start

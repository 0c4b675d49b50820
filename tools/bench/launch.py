"""How soon things start: swtpm under `exec` and `run`, the help, and a test's TPM."""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from swtpm_timing import profiles, testing
from swtpm_timing._support import lifetime, system
from swtpm_timing.launch.settings import Settings
from swtpm_timing.launch.shim import Shim
from swtpm_timing.tpm import swtpm
from tools.bench.result import Result

_ROUNDS = 20
_CHIP = "infineon-slb9670"
_COMMAND = str(Path(sys.executable).with_name("swtpm-timing"))


def run() -> list[Result]:
    run_line = [_COMMAND, "run", "--profile", _CHIP, "--", "swtpm"]
    with lifetime.scratch_folder() as folder:
        (folder / "out").mkdir()
        Shim.made(folder, profiles.find(_CHIP), Settings(), folder / "out")
        stock_ms, exec_ms, python_ms, help_ms, run_ms, plain_ms, fixture_ms = _medians_ms(
            lambda: _socket_after_ms([system.swtpm()]),
            lambda: _socket_after_ms([str(folder / "bin/swtpm")]),
            lambda: _program_ms(sys.executable, "-c", "pass"),
            lambda: _program_ms(_COMMAND, "--help"),
            lambda: _socket_after_ms(run_line),
            lambda: _fixture_ms(is_timed=False),
            lambda: _fixture_ms(is_timed=True),
        )

    def within(name: str, theirs: float, ours: float, times: float) -> Result:
        return Result(name, theirs, ours, "ms", f"<= {times} x", ours <= times * theirs)

    return [
        within("socket under exec", stock_ms, exec_ms, 2.5),
        Result("--help, beside python -c pass", python_ms, help_ms, "ms", "<= 250", help_ms <= 250),
        Result("socket under run", stock_ms, run_ms, "ms", "<= 400", run_ms <= 400),
        within("timed_tpm, set up and torn down", plain_ms, fixture_ms, 1.5),
    ]


def _medians_ms(*trials: Callable[[], float]) -> list[float]:
    rounds = [[trial() for trial in trials] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _program_ms(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - start) * 1000


def _fixture_ms(*, is_timed: bool) -> float:
    """Do what the fixture does. In account mode, since TPM2_Startup's time is the chip's."""
    start = time.perf_counter()
    if is_timed:
        with testing.tpm(testing.Request.of(_CHIP, {"mode": "account"}, Path())) as tpm:
            tpm.summary()
    else:
        with swtpm.started("2.0"):
            pass
    return (time.perf_counter() - start) * 1000


def _socket_after_ms(program: list[str]) -> float:
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as client:
        control = Path(name) / "ctrl"
        flags = ["--tpm2", "--tpmstate", f"dir={name}", "--ctrl", f"type=unixio,path={control}"]
        start = time.perf_counter()
        with subprocess.Popen([*program, "socket", *flags]) as process:
            while client.connect_ex(str(control)) and process.poll() is None:
                pass
            elapsed = time.perf_counter() - start
            assert process.poll() is None
            process.kill()
    return elapsed * 1000

"""How soon swtpm's socket appears when `exec` has put its shim in front."""

import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from bench.result import Result
from swtpm_timing import profiles
from swtpm_timing._support import lifetime, stock
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.plugin.shim import Shim

_ROUNDS = 100


def run() -> list[Result]:
    with lifetime.scratch_folder() as folder:
        (folder / "out").mkdir()
        Shim.made(folder, profiles.find("infineon-slb9670"), Settings(), folder / "out")
        programs = (stock.swtpm(), str(folder / "bin/swtpm"))
        rounds = [[_socket_after_ms(program) for program in programs] for _ in range(_ROUNDS)]
    stock_ms, timed_ms = (statistics.median(times) for times in zip(*rounds, strict=True))
    return [
        Result(
            "socket under exec", stock_ms, timed_ms, "ms", "<= 2.5 x", timed_ms <= 2.5 * stock_ms
        )
    ]


def _socket_after_ms(program: str) -> float:
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as client:
        control = Path(name) / "ctrl"
        flags = ["--tpm2", "--tpmstate", f"dir={name}", "--ctrl", f"type=unixio,path={control}"]
        start = time.perf_counter()
        with subprocess.Popen([program, "socket", *flags]) as process:
            while client.connect_ex(str(control)) and process.poll() is None:
                pass
            elapsed = time.perf_counter() - start
            assert process.poll() is None
            process.kill()
    return elapsed * 1000

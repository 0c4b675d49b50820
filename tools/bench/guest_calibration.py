"""`calibrate`'s tests through a guest's own driver and resource manager, on the guest's clock."""

import shlex
import statistics
import struct
import subprocess

from swtpm_timing import profiles
from swtpm_timing._support.messages import quiet
from swtpm_timing.errors import Error
from swtpm_timing.guests import machines
from swtpm_timing.guests.guest import Guest
from swtpm_timing.launch import compiler
from swtpm_timing.launch.settings import Settings
from swtpm_timing.measuring.calibration import report
from swtpm_timing.measuring.calibration.access import Secrets
from swtpm_timing.measuring.calibration.sampling import Plan, measure
from swtpm_timing.options import Options
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.tpm.capabilities import identify
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.virt.lab import temporary_lab
from tools.bench.result import Result

_CHIP = "intel-ptt"
_MEAN = Options(variance="mean", persona=False)
_PLAN = Plan(samples=5, key_samples=0)
_SHARE, _LEAST_MS = 0.02, 0.3

# Answers each command with its time, and then its response.
_STOPWATCH = """
import os, struct, sys, time
tpm = os.open(sys.argv[1], os.O_RDWR)
while head := sys.stdin.buffer.read(6):
    command = head + sys.stdin.buffer.read(int.from_bytes(head[2:], "big") - 6)
    start = time.perf_counter()
    os.write(tpm, command)
    response = os.read(tpm, 4096)
    os.write(1, struct.pack("!d", time.perf_counter() - start) + response)
"""


class _Device(Connection):
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout and process.stderr
        self._in, self._out, self._errors = process.stdin, process.stdout, process.stderr

    def transmit(self, request: bytes) -> bytes:
        return self._exchange(request)

    def _exchange(self, request: bytes) -> bytes:
        self._in.write(request)
        self._in.flush()
        if not (seconds := self._out.read(8)):
            raise Error(f"the guest's stopwatch has ended:\n{self._errors.read().decode()}")
        self.last_ms = 1000 * struct.unpack("!d", seconds)[0]
        head = self._out.read(6)
        return head + self._out.read(int.from_bytes(head[2:]) - 6)

    def close(self) -> None:
        self._in.close()


def run() -> list[Result]:
    truth = profiles.find(_CHIP)
    with temporary_lab() as lab:
        state = runner.prepare(lab, definition.find("sealed-storage"), "2.0")["guest"]
        with (
            machines.timing_in(lab, truth, Settings(options=_MEAN)) as timing,
            machines.restored(lab, state, timing) as guest,
        ):
            return [
                one for path in ("/dev/tpm0", "/dev/tpmrm0") for one in _errors(guest, path, truth)
            ]


def _errors(guest: Guest, path: str, truth: profiles.Profile) -> list[Result]:
    with guest.spawn(f"exec python3 -I -S -c {shlex.quote(_STOPWATCH)} {path}") as process:
        device = _Device(process)
        found = measure(device, identify(device), _PLAN.works("2.0"), _PLAN, Secrets(), quiet)
        device.close()
        process.wait()
    pricers = [compiler.pricer(one, _MEAN) for one in (truth, report.profile_of(found, "found"))]
    pairs = [
        [pricer.charge(one.work).time_ms for pricer in pricers] for one in found.taken.values()
    ]
    shares = [abs(ours - true) / max(_SHARE * true, _LEAST_MS) for true, ours in pairs]
    error_ms = statistics.median(ours - true for true, ours in pairs)
    misses = sum(share > 1 for share in shares)
    return [
        Result(f"{path}, median error", None, error_ms, "ms", "none", True),
        Result(f"{path}, beyond 2% or 0.3 ms", None, misses, f"of {len(shares)}", "0", not misses),
        Result(f"{path}, worst", None, max(shares), "x that", "<= 1", not misses),
    ]

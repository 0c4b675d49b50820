"""What a program in a guest waits for a TPM2_GetRandom of 4 ms to 1 s, on TIS and on CRB.

The guest times write() and read() on /dev/tpm0. Each last row is the offset itself,
from which the default in swtpm_timing/virt/domain/tables.py is taken.
"""

import os
from statistics import median

from swtpm_timing import traces
from swtpm_timing.cli.output import warn
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.virt import attachment, metadata, status
from swtpm_timing.virt.connection import connect
from swtpm_timing.virt.lab import Lab, temporary_lab
from tools.bench import bare_guest
from tools.bench.bare_guest import BareGuest
from tools.bench.result import Result

PROFILE = "infineon-slb9670-7.85"
ROUNDS = {4: 201, 15: 101, 60: 31, 250: 11, 1000: 7}  # by the chip's time, in ms
WITHIN_MS = 0.5

_STOPWATCH = """python3 -IS -c '
import os, sys, time
tpm = os.open("/dev/tpm0", os.O_RDWR)
times = []
for _ in range(int(sys.argv[1])):
    start = time.perf_counter()
    os.write(tpm, bytes.fromhex("8001 0000000c 0000017b 0020"))
    os.read(tpm, 4096)
    times.append(1000 * (time.perf_counter() - start))
print(*times)'"""


def run() -> list[Result]:
    if os.geteuid():
        warn("left out the VMs, which need root: sudo ./run bench bus")
        return []
    with temporary_lab() as lab:
        return [result for name in ("tpm-tis", "tpm-crb") for result in _measure(lab, name)]


def _measure(lab: Lab, interface: str) -> list[Result]:
    with bare_guest.running(lab, interface, None) as guest:
        stock_ms = median(_inside_ms(guest, 201))
    results, offsets_ms = [], []
    timing = metadata.element(Settings("instant", trace=True))
    with bare_guest.running(lab, interface, timing) as guest:
        unscaled_ms = _timed(guest, 1, 1)[0][1].charged_ms
        for chip_ms, rounds in ROUNDS.items():
            pairs = _timed(guest, chip_ms / unscaled_ms, rounds)
            inside_ms = median(ms for ms, _ in pairs)
            offsets_ms.append(median(ms - record.delivered_ms for ms, record in pairs))
            name = f"a command of {chip_ms} ms inside a guest, {interface}, median"
            met = abs(inside_ms - chip_ms) <= WITHIN_MS
            results.append(Result(name, stock_ms, inside_ms, "ms", f"+/- {WITHIN_MS}", met))
    name = f"added by the bus and the driver, {interface}"
    return [*results, Result(name, None, median(offsets_ms), "ms", "none", True)]


def _inside_ms(guest: BareGuest, rounds: int) -> list[float]:
    return list(map(float, guest.run(f"{_STOPWATCH} {rounds}").split()))


def _timed(guest: BareGuest, scale: float, rounds: int) -> list[tuple[float, traces.Record]]:
    """Return each command's time by the guest's clock, with its line in the trace."""
    with connect(guest.lab.uri) as connection:
        domain = connection.lookupByName(guest.name)
        options = Options(scale=scale, variance="mean", persona=False)
        attachment.change(domain, lambda _: Settings(PROFILE, options))
        trace = status.files_of(domain).trace
    inside_ms = _inside_ms(guest, rounds)
    return list(zip(inside_ms, list(traces.read(trace))[-rounds:], strict=True))

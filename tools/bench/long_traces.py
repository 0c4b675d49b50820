"""Traces of any length, and the time and memory that a command takes for one."""

import sys
from itertools import cycle, islice
from pathlib import Path

import msgspec

from swtpm_timing import profiles
from swtpm_timing._support import processes
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Code, Tpm2, storage

CHIP = "infineon-slb9670-7.85"

_MEASURE = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def timed(*arguments: str | Path) -> tuple[float, float]:
    """Return the seconds and the peak MiB of one run of `swtpm-timing`."""
    # A process counts its parent's memory as its own first peak, so a small one is put between.
    command = [sys.executable, "-S", "-c", _MEASURE, sys.executable, "-m", "swtpm_timing"]
    seconds, kib = processes.output([*command, *arguments]).split()
    return float(seconds), int(kib) / 1024


def write(path: Path, count: int) -> None:
    """Repeat a real run's commands, one after another at the chip's pace."""
    with swtpm.started("2.0", profiles.find(CHIP), Options(mode="account")) as running:
        tpm = Tpm2(running.connection)
        tpm.flush(tpm.create_primary(storage("ECC-NIST_P256")))
        for size in range(1, 33):
            tpm.call(Code.GetRandom, size.to_bytes(2))
            tpm.properties(0x100, size)
        header, records = running.trace.header, running.records()[1:]
    now = records[0].time
    with path.open("wb") as file:
        file.write(msgspec.json.encode(header) + b"\n")
        for seq, record in enumerate(islice(cycle(records), count), 1):
            line = msgspec.structs.replace(
                record, seq=seq, time=round(now, 6), delivered_ms=record.charged_ms
            )
            file.write(msgspec.json.encode(line) + b"\n")
            now += (record.charged_ms + 1) / 1000

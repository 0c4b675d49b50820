"""What a study adds to each cell, and the report on a million commands."""

import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import msgspec

from bench.result import Result
from swtpm_timing import profiles
from swtpm_timing.cli.output import warn
from swtpm_timing.options import Options
from swtpm_timing.scenarios import runner
from swtpm_timing.studies import definition, execution, store
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.tpm2_templates import storage
from swtpm_timing.virt.lab import temporary_lab

CHIP = "infineon-slb9670-7.85"
COMMANDS = 1_000_000
STUDY = f"""
format = 1
profiles = ["{CHIP}"]
[scenarios.nothing]
command = "true"
"""


def run() -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        return [*_cells(Path(scratch)), *_long_trace(Path(scratch))]


def _cells(folder: Path) -> list[Result]:
    if os.geteuid():
        warn("left out the cells, which need root: sudo ./run bench studies")
        return []
    (folder / "study.toml").write_text(STUDY)
    study = definition.load(folder / "study.toml")
    plan = next(iter(study.plans.values()))
    with temporary_lab() as lab:
        runner.prepare(lab, plan.scenario, plan.tpm_version)
    marks = [time.monotonic()]
    with store.opened(folder / "results", study.manifest) as results:
        execution.run(study, results, lambda _done: marks.append(time.monotonic()))
    added_s: dict[str | None, list[float]] = {None: [], CHIP: []}
    for run, start, end in zip(results.results().finished, marks[:-1], marks[1:], strict=True):
        own_s = sum(phase.elapsed_ms for phase in run.result.phases) / 1000
        added_s[run.cell.profile].append(end - start - own_s)
    stock, timed = median(added_s[None]), median(added_s[CHIP])
    name = "a study's cell, beyond its workload, median"
    return [Result(name, stock, timed, "s", "<= 10", max(stock, timed) <= 10)]


def _long_trace(folder: Path) -> list[Result]:
    trace, page = folder / "long.jsonl", folder / "long.html"
    _write_trace(trace)
    results = [
        *_timed("summary of a million commands", 15, "trace", "summary", trace),
        # This one reads the trace twice, prices it on every chip, and draws.
        *_timed("HTML report on them", 30, "study", "report", trace, "-o", page),
    ]
    page_mib = page.stat().st_size / 2**20
    return [*results, Result("the report's page", None, page_mib, "MiB", "< 5", page_mib < 5)]


def _timed(name: str, most_s: int, *arguments: str | Path) -> list[Result]:
    start = time.monotonic()
    command = [sys.executable, "-m", "swtpm_timing", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    seconds, peak_mib = time.monotonic() - start, usage.ru_maxrss / 1024
    return [
        Result(f"{name}, time", None, seconds, "s", f"< {most_s}", seconds < most_s),
        Result(f"{name}, memory", None, peak_mib, "MiB", "< 300", peak_mib < 300),
    ]


def _write_trace(path: Path) -> None:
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
        for seq, record in enumerate(islice(cycle(records), COMMANDS), 1):
            line = msgspec.structs.replace(
                record, seq=seq, time=round(now, 6), delivered_ms=record.charged_ms
            )
            file.write(msgspec.json.encode(line) + b"\n")
            now += (record.charged_ms + 1) / 1000

"""Tate and Vishwanathan's tables III to IX and figures 2 and 3: counters by a log and a tree.

The protocols run once, for real, and their trace is priced for each chip. A sample then runs on
each chip against the clock.
"""

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from swtpm_timing import profiles, traces
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error
from swtpm_timing.options import Options
from swtpm_timing.papers import designs
from swtpm_timing.papers.designs.counters import (
    NONCE_SIZE,
    LogCounters,
    LogSetup,
    TreeCounters,
    zipf_requests,
)
from swtpm_timing.profiles import store
from swtpm_timing.tpm import swtpm
from swtpm_timing.traces.repricing import reprice

SCHEMES = ("log", "tree")
OPERATIONS = ("increment", "read")

_EXTENSIONS = ["hash-tree"]
_PAPER = "tate-vishwanathan-wallets"
_Counters = LogCounters | TreeCounters


_STYLES = {"log": "-", "tree": "--"}


@dataclass(frozen=True)
class Cell:
    """As in the paper, the log's time is that of all its counters and the tree's that of one."""

    scheme: str
    operation: str
    chip: str
    counters: int
    our_s: float
    simulator_s: float
    real_s: float | None = None


@dataclass(frozen=True)
class ZipfRead:
    """`gap` counts the increments since this counter's own. `host_s` is the check, on this host."""

    scheme: str
    gap: int
    size_bytes: int
    host_s: float
    tpm_s: dict[str, float]


@dataclass(frozen=True)
class Statistics:
    scheme: str
    whose: str
    min_s: float
    max_s: float
    mean_s: float
    median_s: float
    stdev_s: float


@dataclass(frozen=True)
class Increment:
    """One increment by the log: the paper's table, the sum of its stated parts, and ours."""

    chip: str
    table_s: float
    parts_s: float
    our_s: float


@dataclass(frozen=True)
class Sample:
    chip: str
    scheme: str
    operation: str
    charged_s: float
    clock_s: float


@dataclass(frozen=True)
class Result:
    cells: list[Cell]
    zipf: list[Statistics]
    increments: list[Increment]
    samples: list[Sample]
    zipf_reads: list[ZipfRead]


def measure(most_counters: int, seed: int, progress: Progress) -> Result:
    paper = store.figures(_PAPER)
    sizes = [size for size in paper["counters"] if size <= most_counters]
    with designs.owned_state() as owned, designs.untimed("1.2", _EXTENSIONS, owned) as prepared:
        setup = LogSetup.create(prepared.connection)
        TreeCounters(prepared.connection, 2)  # makes the tree's key
        progress(f"Round-robin requests to {sizes[0]} to {sizes[-1]} counters, in both schemes")
        cells = _round_robin(prepared.state, setup, sizes, paper)
        progress(f"Zipf requests to {sizes[-1]} counters")
        reads = _zipf(prepared.state, setup, sizes[-1], seed, list(paper["chips"]))
        progress("A sample against the clock")
        samples = _samples(prepared.state, setup, sizes[-1], list(paper["chips"]))
    zipf = []
    for scheme in SCHEMES:
        zipf.append(Statistics(scheme, "paper: atmel", **paper["zipf"][scheme]))
        for chip in paper["chips"]:
            times = [read.tpm_s[chip] + read.host_s for read in reads if read.scheme == scheme]
            each = (min, max, statistics.mean, statistics.median, statistics.stdev)
            zipf.append(Statistics(scheme, chip, *(statistic(times) for statistic in each)))
    increments = [
        Increment(
            cell.chip,
            cell.real_s / cell.counters,
            sum(paper["chips"][cell.chip]["parts_s"]),
            cell.our_s / cell.counters,
        )
        for cell in cells
        if cell.real_s and cell.operation == "increment" and cell.counters == sizes[-1]
    ]
    return Result(cells, zipf, increments, samples, reads)


def _counters(scheme: str, link: designs.Stepper, setup: LogSetup, size: int) -> _Counters:
    return LogCounters(link, setup) if scheme == "log" else TreeCounters(link, size)


def _request(counters: _Counters, operation: str, counter: int, verifier: Any = None) -> int:
    """Read or increment, and check the certificate. Return its size."""
    nonce = os.urandom(NONCE_SIZE)
    certificate = getattr(counters, operation)(counter, nonce)
    getattr(verifier or counters.verifier, operation)(counter, nonce, certificate)
    return int(certificate.size)


def _charges_s(records: Sequence[traces.Record], chip: str) -> list[float]:
    repriced = reprice(records, profiles.find(f"{chip}-1.2"), designs.ACCOUNT)
    return [record.charged_ms / 1000 for record in repriced]


def _round_robin(
    state: Path, setup: LogSetup, sizes: Sequence[int], paper: dict[str, Any]
) -> list[Cell]:
    steps = {}
    with designs.untimed("1.2", _EXTENSIONS, state) as tpm:
        link = designs.Stepper(tpm.connection)
        log = LogCounters(link, setup)
        for scheme in SCHEMES:
            for size in sizes:
                counters = log if scheme == "log" else TreeCounters(link, size)
                for operation in OPERATIONS:
                    with link.step() as steps[scheme, operation, size]:
                        for counter in range(size):
                            _request(counters, operation, counter)
        records = tpm.records()
    cells = []
    for chip, tables in paper["chips"].items():
        charges = _charges_s(records, chip)
        for (scheme, operation, size), step in steps.items():
            printed = {
                key: row[sizes.index(size)] for key, row in tables[scheme][operation].items()
            }
            our_s = sum(charges[step.commands]) / (1 if scheme == "log" else size)
            cells.append(Cell(scheme, operation, chip, size, our_s, **printed))
    return cells


def _zipf(
    state: Path, setup: LogSetup, size: int, seed: int, chips: Sequence[str]
) -> list[ZipfRead]:
    """Create every counter. Then make as many requests, each a read and an increment."""
    requests = zipf_requests(size, size, seed)
    seen = []
    with designs.untimed("1.2", _EXTENSIONS, state) as tpm:
        link = designs.Stepper(tpm.connection)
        for scheme in SCHEMES:
            counters = _counters(scheme, link, setup, size)
            latest: dict[int, int] = {}
            for place, counter in enumerate([*reversed(range(size)), *requests]):
                if counter in latest:
                    stranger = replace(counters.verifier)  # who has checked no entry yet
                    with link.step() as step:
                        size_bytes = _request(counters, "read", counter, stranger)
                    seen.append((scheme, place - latest[counter] - 1, size_bytes, step))
                _request(counters, "increment", counter)
                latest[counter] = place
        records = tpm.records()
    charges = {chip: _charges_s(records, chip) for chip in chips}
    return [
        ZipfRead(
            scheme,
            gap,
            size_bytes,
            (step.elapsed_ms - step.tpm_ms) / 1000,
            {chip: sum(charges[chip][step.commands]) for chip in chips},
        )
        for scheme, gap, size_bytes, step in seen
    ]


def _samples(state: Path, setup: LogSetup, size: int, chips: Sequence[str]) -> list[Sample]:
    def sample(chip: str, tpm: swtpm.Swtpm) -> list[Sample]:
        link, steps = designs.Stepper(tpm.connection), {}
        for scheme in SCHEMES:
            counters = _counters(scheme, link, setup, size)
            for operation in OPERATIONS:
                with link.step() as steps[scheme, operation]:
                    _request(counters, operation, 0)
        charges = [record.charged_ms / 1000 for record in tpm.records()]
        return [
            Sample(chip, *key, sum(charges[step.commands]), step.elapsed_ms / 1000)
            for key, step in steps.items()
        ]

    # The pool is left last, so that an interrupt ends the TPMs that its threads are waiting for.
    with ThreadPoolExecutor(len(chips)) as pool, ExitStack() as stack:
        options = Options(variance="mean")
        tpms = [
            stack.enter_context(
                swtpm.started("1.2", profile, options, extensions=_EXTENSIONS, state=state)
            )
            for profile in (profiles.find(f"{chip}-1.2") for chip in chips)
        ]
        samples = [one for each in pool.map(sample, chips, tpms) for one in each]
    if any(one.clock_s < one.charged_s for one in samples):
        raise Error("a sample took less time than it was charged")
    return samples


def draw(result: Result, folder: Path) -> list[Path]:
    files = {
        folder / "wallet-figure-2.png": _draw_round_robin(result),
        folder / "wallet-figure-3.png": _draw_zipf(result),
    }
    for path, figure in files.items():
        figure.savefig(path, dpi=120)
    return list(files)


def _draw_round_robin(result: Result) -> Figure:
    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle("Figure 2: round-robin requests. Lines are ours, and dots the paper's.")
    chips = list(dict.fromkeys(cell.chip for cell in result.cells))
    for axes, operation in zip(figure.subplots(1, 2, sharey=True), OPERATIONS, strict=True):
        for number, chip in enumerate(chips):
            for scheme in SCHEMES:
                key = (scheme, operation, chip)
                cells = [c for c in result.cells if (c.scheme, c.operation, c.chip) == key]
                sizes, colour = [cell.counters for cell in cells], f"C{number}"
                label = f"{chip}: " + ("log, all counters" if scheme == "log" else "tree, just one")
                axes.plot(sizes, [c.our_s for c in cells], colour + _STYLES[scheme], label=label)
                axes.plot(sizes, [c.real_s or c.simulator_s for c in cells], ".", color=colour)
        axes.set_xscale("log", base=2)
        axes.set(yscale="log", xlabel="counters", ylabel="TPM time, s", title=operation)
        axes.legend(fontsize="small")
    return figure


def _draw_zipf(result: Result) -> Figure:
    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle("Figure 3: reads under Zipf requests")
    times, sizes = figure.subplots(1, 2)
    for scheme in SCHEMES:
        reads = sorted((r for r in result.zipf_reads if r.scheme == scheme), key=lambda r: r.gap)
        gaps = [read.gap for read in reads]
        for number, chip in enumerate(reads[0].tpm_s):
            seconds = [read.tpm_s[chip] + read.host_s for read in reads]
            times.plot(gaps, seconds, f"C{number}{_STYLES[scheme]}", label=f"{chip}: {scheme}")
        sizes.plot(gaps, [read.size_bytes for read in reads], f"k{_STYLES[scheme]}", label=scheme)
    for axes, label in (
        (times, "TPM time and this host's check, s"),
        (sizes, "certificate, bytes"),
    ):
        axes.set(yscale="log", xlabel="increment gap", ylabel=label)
        axes.legend(fontsize="small", ncols=2)
    return figure

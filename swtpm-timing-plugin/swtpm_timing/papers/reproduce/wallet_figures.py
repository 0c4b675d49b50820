"""Draws Tate and Vishwanathan's figures 2 and 3 from our results."""

from pathlib import Path

from matplotlib.figure import Figure

from swtpm_timing.papers.reproduce.wallet import OPERATIONS, SCHEMES, Result

_STYLES = {"log": "-", "tree": "--"}


def draw(result: Result, folder: Path) -> list[Path]:
    files = {
        folder / "wallet-figure-2.png": _round_robin(result),
        folder / "wallet-figure-3.png": _zipf(result),
    }
    for path, figure in files.items():
        figure.savefig(path, dpi=120)
    return list(files)


def _round_robin(result: Result) -> Figure:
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


def _zipf(result: Result) -> Figure:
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

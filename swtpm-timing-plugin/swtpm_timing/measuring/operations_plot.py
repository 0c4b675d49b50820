"""Draws chips' times for the common operations, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from swtpm_timing.errors import InputError
from swtpm_timing.measuring.operations import OPERATIONS, OperationTime

_MARKERS = {"measured": "o", "derived": "s", "assumed": "x"}


def draw(chips: Mapping[str, Sequence[OperationTime]], path: Path) -> None:
    """Write a dot plot, in the format that the file's suffix names."""
    present = {time.operation for times in chips.values() for time in times}
    rows = [operation for operation in OPERATIONS if operation in present]
    figure = Figure(figsize=(10, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    keys = []
    for number, (name, times) in enumerate(chips.items()):
        colour = colormaps["tab10" if len(chips) <= 10 else "tab20"](number % 20)
        offset = 0.7 * ((number + 0.5) / len(chips) - 0.5)
        for time in times:
            row = rows.index(time.operation) + offset
            axes.plot(time.mean_ms, row, _MARKERS[time.basis], color=colour)
        keys.append(Line2D([], [], color=colour, linewidth=6, label=name.replace("$", r"\$")))
    for basis, marker in _MARKERS.items():
        keys.append(Line2D([], [], color="grey", linestyle="", marker=marker, label=basis))
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set(xscale="log", xlabel="mean time, ms", ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), rows)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.grid(axis="x", color="0.85")
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path}: a plot's name must end in .png, .svg or .pdf")
    figure.savefig(path, dpi=120)

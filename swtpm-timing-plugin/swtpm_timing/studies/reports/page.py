"""A report as one HTML page with SVG plots. It runs no script and loads nothing."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import ParamSpec

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from swtpm_timing._support.messages import printable
from swtpm_timing.pricing import BASES
from swtpm_timing.studies.reports import Report, Section, tables
from swtpm_timing.studies.reports.series import Estimate, Timeline, Tpm
from swtpm_timing.studies.results import STOCK
from swtpm_timing.traces import repricing

# So many workloads and series get plots. The rest have only tables, so that the page stays light.
MAX_PLOTTED = 8

_WIDTH_IN, _ROW_IN = 10.0, 0.27
_MAX_ROWS, _MAX_LABEL = 12, 36
_BASIS_COLOURS = dict(zip(BASES, ("#0b4f8a", "#62a3d6", "#e8a33d"), strict=True))
_TPM, _GUEST, _INK = "#2a7f62", "#c5cad1", "#22272e"
_BANDS = ("#eef1f5", "#dfe5ec")

_P = ParamSpec("_P")


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        tables=tables,
        plots={"overhead": overhead, "commands": commands, "timeline": timeline},
        caveat=repricing.CAVEAT,
        most_plotted=MAX_PLOTTED,
        plotted=list(report.timelines)[:MAX_PLOTTED],
    )


def _svg(draw: Callable[_P, Figure]) -> Callable[_P, str]:
    @wraps(draw)
    def drawn(*arguments: _P.args, **named: _P.kwargs) -> str:
        with matplotlib.rc_context(), warnings.catch_warnings():
            _set_style()
            # The browser draws the text, with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            text = io.StringIO()
            unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*arguments, **named).savefig(text, format="svg", metadata=unsigned)
        document = text.getvalue()
        return document[document.index("<svg") :]

    return drawn


def _set_style() -> None:
    matplotlib.rcdefaults()
    matplotlib.rc("svg", fonttype="none", hashsalt="swtpm-timing")
    matplotlib.rc("text", parse_math=False, color=_INK)  # names are users' text
    matplotlib.rc("font", size=9)
    matplotlib.rc("axes", titlesize=10, titlelocation="left", axisbelow=True, edgecolor="#8a929c")
    matplotlib.rc("axes.spines", top=False, right=False)
    matplotlib.rc("ytick.major", size=0)
    matplotlib.rc("legend", frameon=False, columnspacing=1.2, handlelength=1.0)


def _short(label: str, most: int = _MAX_LABEL) -> str:
    label = printable(label)
    return label if len(label) <= most else f"{label[: most - 1]}…"


def _panels(labels: Sequence[str], count: int, extra_in: float = 1.25) -> tuple[Figure, list[Axes]]:
    """Return plots side by side, which share one row for each label."""
    figure = Figure((_WIDTH_IN, extra_in + _ROW_IN * max(len(labels), 2)), layout="constrained")
    panels = list(figure.subplots(1, count, sharey=True, squeeze=False)[0])
    panels[0].set_yticks(range(len(labels)), [_short(label) for label in labels])
    panels[0].set_ylim(max(len(labels), 1) - 0.4, -0.6)
    for axes in panels:
        axes.grid(axis="x", color="#e3e6ea")
    return figure, panels


def _stack(axes: Axes, parts: dict[str, tuple[str, list[float]]], quantity: str) -> float:
    """Draw stacked bars of milliseconds, and return how many make the axis' unit."""
    totals = [sum(row) for row in zip(*(values for _, values in parts.values()), strict=True)]
    per_unit = 1000 if max(totals, default=0) >= 2000 else 1
    left = [0.0] * len(totals)
    for label, (colour, values) in parts.items():
        widths = [value / per_unit for value in values]
        axes.barh(range(len(widths)), widths, 0.66, left, color=colour, label=label)
        left = [edge + width for edge, width in zip(left, widths, strict=True)]
    axes.set_xlabel(f"{quantity}, {'s' if per_unit > 1 else 'ms'}")
    axes.use_sticky_edges = False
    if totals:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(parts), borderaxespad=0)
    return per_unit


def _intervals(axes: Axes, estimates: Sequence[Estimate | None], per_unit: float) -> None:
    for row, estimate in enumerate(estimates):
        if estimate and estimate.margin is not None:
            mean, margin = estimate.mean / per_unit, estimate.margin / per_unit
            axes.errorbar(mean, row, xerr=margin, color=_INK, capsize=3, linewidth=1)
    axes.set_xlim(left=0)


@_svg
def overhead(section: Section) -> Figure:
    """By chip: the charged time and what it rests on, and the whole time with the guest's."""
    rows = section.series
    figure, (charged, elapsed) = _panels([row.profile or STOCK for row in rows], 2, 0.95)
    shares = {
        basis: (colour, [row.tpm.basis_ms[basis] if row.tpm else 0.0 for row in rows])
        for basis, colour in _BASIS_COLOURS.items()
    }
    per_unit = _stack(charged, shares, "time charged by the chip")
    _intervals(charged, [row.tpm.charged_ms if row.tpm else None for row in rows], per_unit)

    guest = [row.tpm.other_ms if row.tpm else 0.0 for row in rows]
    rest = [max(0.0, row.elapsed_ms.mean - own) for row, own in zip(rows, guest, strict=True)]
    parts = {
        "guest": (_GUEST, guest),
        "TPM": (_TPM, [ms if row.tpm else 0.0 for row, ms in zip(rows, rest, strict=True)]),
        "both, untraced": (
            "#8a929c",
            [0.0 if row.tpm else ms for row, ms in zip(rows, rest, strict=True)],
        ),
    }
    per_unit = _stack(elapsed, parts, "time elapsed")
    _intervals(elapsed, [row.elapsed_ms for row in rows], per_unit)
    return figure


@_svg
def commands(tpm: Tpm) -> Figure:
    """The most expensive commands' time, and their energy if the profile knows it."""
    rows = tpm.commands[:_MAX_ROWS]
    has_energy = tpm.charged_mj is not None
    figure, panels = _panels([row.command for row in rows], 1 + has_energy, 0.8)
    shares = {
        basis: (colour, [row.charged_ms if row.basis == basis else 0.0 for row in rows])
        for basis, colour in _BASIS_COLOURS.items()
    }
    _stack(panels[0], shares, "time charged")
    if has_energy:
        panels[1].barh(range(len(rows)), [row.charged_mj or 0.0 for row in rows], 0.66, color=_TPM)
        panels[1].set_xlabel("energy, mJ")
    for axes in panels:
        axes.set_xlim(left=0)
    return figure


@_svg
def timeline(line: Timeline) -> Figure:
    """The application's phases, and under them one lane for each command."""
    lanes = _lanes(line)
    figure, (axes,) = _panels(["phase", *lanes], 1, 0.6)
    length_s = line.length_s or 1.0
    for number, (name, start, width) in enumerate(line.phases):
        axes.axvspan(start, start + width, color=_BANDS[number % 2], linewidth=0)
        if (room := int(115 * width / length_s)) >= min(len(name), 5):
            axes.text(start + width / 2, 0, _short(name, room), ha="center", va="center")
    for row, bars in enumerate(lanes.values(), 1):
        spans = [(start, max(end - start, 1.2 * line.step_s)) for start, end in bars]
        axes.broken_barh(spans, (row - 0.33, 0.66), color=_TPM, linewidth=0)
    axes.grid(visible=False)
    axes.set_xlim(0, length_s)
    axes.set_xlabel("time, s")
    return figure


def _lanes(line: Timeline) -> dict[str, list[list[float]]]:
    """Keep the busiest lanes, in the order of their first use, and join the rest."""
    busy = {key: sum(end - start for start, end in bars) for key, bars in line.lanes.items()}
    kept = set(sorted(busy, key=lambda key: -busy[key])[:_MAX_ROWS])
    one_guest = len({guest for guest, _ in line.lanes}) == 1
    lanes: dict[str, list[list[float]]] = {}
    others: list[list[float]] = []
    for (guest, command), bars in line.lanes.items():
        if (guest, command) in kept:
            lanes[command if one_guest else f"{guest}: {command}"] = bars
        else:
            others += bars
    return lanes | ({"others": others} if others else {})

"""A report for the terminal, as Markdown, and as CSV."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TextIO

from tabulate import tabulate

from swtpm_timing._support import messages, outfile
from swtpm_timing._support.messages import printable
from swtpm_timing.scenarios.application import text_of
from swtpm_timing.studies.reports import Report, Section, tables
from swtpm_timing.studies.reports.tables import Table
from swtpm_timing.studies.results import Finished, Results
from swtpm_timing.traces import repricing

_BRIEF_ROWS = 5
# An underscore inside a word, as in TPM2_Sign, means nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#~!$@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]")


class Terminal:
    """How each kind of block is spelled."""

    def words(self, text: str) -> str:
        return printable(text)

    def heading(self, text: str, level: int) -> str:
        text = messages.paragraph(text)
        return (
            f"{text}\n{'=-'[level - 1] * min(len(text), messages.WIDTH)}"
            if level < 3
            else f"{text}:"
        )

    def paragraph(self, text: str, first: str = "") -> str:
        return messages.paragraph(text, first)

    def items(self, texts: list[str]) -> str:
        return "\n".join(self.paragraph(text, "- ") for text in texts)

    def table(self, table: Table) -> str:
        if not table.rows:
            return ""
        rows = [[self.cell(cell) for cell in row] for row in table.rows]
        headers = [self.words(header) for header in table.headers]
        return self.layout(headers, rows, table.alignments)

    def layout(self, headers: list[str], rows: list[list[str]], alignments: list[str]) -> str:
        return messages.table(headers, rows, alignments)

    def cell(self, text: str) -> str:
        return self.words(text)


class Markdown(Terminal):
    def layout(self, headers: list[str], rows: list[list[str]], alignments: list[str]) -> str:
        return tabulate(rows, headers, "pipe", colalign=alignments, disable_numparse=True)

    def words(self, text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", super().words(text))

    def heading(self, text: str, level: int) -> str:
        return f"{'#' * level} {self.words(text)}"

    def paragraph(self, text: str, first: str = "") -> str:
        return first + self.words(text)

    def cell(self, text: str) -> str:
        return text if re.fullmatch(r"[-\d,. ±%]*", text) else self.words(text)


def render(report: Report, style: Terminal, brief: bool = False) -> str:
    """A brief report has no tables by phase and command, and only the ends of each ranking."""
    blocks = [style.heading(report.name, 1)]
    for section in report.workloads:
        blocks += _section(section, style, brief)
    caveat = [repricing.CAVEAT] if any(section.ranking for section in report.workloads) else []
    blocks += [style.heading("Notes", 2), style.items([tables.LEGEND, *report.notes, *caveat])]
    blocks += [style.heading("Checks", 2), style.table(tables.verdicts(report.checks))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(section: Section, style: Terminal, brief: bool) -> Iterator[str]:
    yield style.heading(str(section.workload), 2)
    yield style.table(tables.ceilings(section))
    yield style.table(tables.answer(section))
    yield style.items(tables.first_findings(section))
    yield style.table(tables.overview(section))
    yield style.table(tables.boot(section))
    yield style.table(tables.metrics(section))
    yield style.items([finding.text for finding in section.findings[tables.FIRST_FINDINGS :]])
    for series in section.series:
        if series.tpm and not brief:
            yield style.heading(f"On {series.profile}", 3)
            yield style.table(tables.phases(series))
            yield style.table(tables.commands(series.tpm))
    if section.ranking:
        table = tables.ranking(section)
        if brief and len(table.rows) > 2 * _BRIEF_ROWS:
            gap = ["..."] + [""] * (len(table.headers) - 1)
            table = replace(
                table, rows=[*table.rows[:_BRIEF_ROWS], gap, *table.rows[-_BRIEF_ROWS:]]
            )
        yield style.heading(f"Every chip, priced from the run on {section.ranked_from}", 3)
        yield style.table(table)


_CELL = (
    *("scenario", "tpm_version", "parameters", "profile", "repeat", "seed", "mode", "accelerator"),
    *("phase", "kind"),
)


def write_phases(file: TextIO, results: Results) -> None:
    """One row for each phase of each cell. Stock swtpm has no profile, and no TPM figures."""
    figures = ("count", "charged_ms", "charged_mj", "delivered_ms", "late")
    rows = (
        [
            *(*_cell(run), phase.name, phase.kind),
            *(getattr(phase.tpm, figure, None) for figure in figures),
            phase.tpm.basis_ms["assumed"] if phase.tpm else None,
            *(None if ms is None else round(ms, 3) for ms in (phase.other_ms, phase.elapsed_ms)),
        ]
        for run in results.finished
        for phase in run.result.phases
    )
    outfile.write_csv(file, (*_CELL, *figures, "assumed_ms", "other_ms", "elapsed_ms"), rows)


def write_commands(file: TextIO, results: Results) -> None:
    """One row for each command in each phase of each cell."""
    figures = ("command", "count", "failed", "charged_ms", "max_ms", "charged_mj", "basis")
    rows = (
        [*_cell(run), phase.name, phase.kind, *(getattr(row, figure) for figure in figures)]
        for run in results.finished
        for phase in run.result.phases
        if phase.tpm
        for row in phase.tpm.commands
    )
    outfile.write_csv(file, (*_CELL, *figures), rows)


def _cell(run: Finished) -> list[object]:
    cell, workload = run.cell, run.cell.workload
    parameters = " ".join(f"{name}={text_of(one)}" for name, one in run.result.parameters.items())
    options = (cell.options.seed, cell.options.mode) if cell.profile else (None, None)
    return [
        *(workload.scenario, workload.tpm_version, parameters, cell.profile, cell.repeat),
        *(*options, run.result.accelerator),
    ]

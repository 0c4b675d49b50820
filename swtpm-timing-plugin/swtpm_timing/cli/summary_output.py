"""The summary of some traces: how long the TPM took, where the time went, and what to do."""

import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support.messages import duration, listing, paragraph
from swtpm_timing.cli.output import print_paragraph, print_table
from swtpm_timing.launch import compiler
from swtpm_timing.launch.phase_marks import Mark
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges, savings
from swtpm_timing.traces.patterns import Patterns
from swtpm_timing.traces.reader import start_of_driver, with_swaps
from swtpm_timing.traces.repricing import PricedChip, profile_of, with_means
from swtpm_timing.traces.summary import summary_of
from swtpm_timing.traces.tally import Tally

_NOTABLE_SHARE = 0.05
_BOOT_COMMANDS = 1000  # more than any firmware sends


class Overview:
    """`own` is the traces' profile, if that may not be installed. `marks` cut them into phases."""

    def __init__(
        self,
        all_traces: Sequence[traces.Trace],
        own: Profile | None = None,
        marks: Sequence[Mark] = (Mark(time=0),),
    ) -> None:
        self.traces, first = all_traces, all_traces[0]
        self.patterns, known = Patterns(), [own] if own else []
        self.metrics = {one.name: one.number for one in marks if one.kind == "metric"}
        starts = [one for one in marks if one.kind != "metric"]
        with warnings.catch_warnings(action="ignore"):  # They come when it is read whole.
            kernel = start_of_driver(islice(first, _BOOT_COMMANDS))
        if kernel and not (starts[1:] or all_traces[1:]):
            starts = [
                Mark(time=0, name="firmware and boot loader"),
                Mark(time=kernel, name="kernel and user space"),
            ]
        self.phases = {one: Tally() for one in starts if starts[1:]}
        has_means = True

        def phase_of(record: traces.Record) -> Mark:
            return starts[bisect_right(starts, record.time, key=attrgetter("time")) - 1]

        for trace in all_traces:
            records = with_means(trace, known)
            has_means &= records is not None
            if not self.phases:
                self.patterns.add(records or trace, str(trace.path), "")
            for mark, part in groupby(records or trace, phase_of) if self.phases else ():
                taker = self.patterns if mark.kind == "trusted" else Patterns()
                taker.add(self.phases[mark].noting(part), str(trace.path), mark.name)
        self.summary = replace(summary_of(self.patterns.tally), has_means=has_means)
        profile = None if self.summary.changes else profile_of(first, known)
        self._modelled_ms: dict[str, float] = defaultdict(float)
        if first.is_recorded:
            profile = self._take_as_recorded()
        self.chip = profile and PricedChip(profile, first.options.scale)
        self.longest_run_ms = None
        if self.chip and not first.is_recorded:
            self.longest_run_ms = self.chip.rank(self.patterns.tally.works()).longest_run_ms

    def _take_as_recorded(self) -> Profile:
        """Real times have no range. Return the nearest profile, and note what it would charge."""
        self.summary = traces.add_up(map(traces.summarize, self.traces))
        self.summary.charged_low_ms = self.summary.charged_high_ms = self.summary.charged_ms
        for row in self.summary.commands:
            row.charged_low_ms = row.charged_high_ms = row.charged_ms
        nearest = profiles.find(self.traces[0].header["profile"])
        pricer = compiler.pricer(nearest, Options(variance="mean"))
        for record in chain.from_iterable(self.traces):
            ms = sum(pricer.charge(one.work).time_ms for one in with_swaps([record]))
            self._modelled_ms[record.command] += ms
        return nearest

    def as_json(self) -> dict[str, Any]:
        return {
            "header": self.traces[0].header,
            "traces": [str(trace.path) for trace in self.traces],
            **asdict(self.summary),
            "longest_run_ms": self.longest_run_ms,
            "phases": [
                {"name": one.name, "kind": one.kind, "operations": one.operations}
                | {"tpm": asdict(summary_of(tally))}
                for one, tally in self.phases.items()
            ],
            "metrics": self.metrics,
        }

    def print(self) -> None:
        click.echo(paragraph(self._answer()) + "\n")
        self._print_commands()
        print_phases([self])
        if notes := " ".join(self._notes()):
            print_paragraph(notes)
        if self.chip:
            found = savings.savings(self.patterns, self.chip)
            main_cost = savings.main_cost(self.patterns, self.chip, found)
            if text := " ".join(filter(None, [main_cost, *(one.text for one in found[:1])])):
                print_paragraph(text)

    def _answer(self) -> str:
        summary, first = self.summary, self.traces[0]
        if first.is_recorded:
            return (
                f"{first.header['chip']}: {summary.count} commands took"
                f" {duration(summary.charged_ms)}. The nearest profile, {first.header['profile']},"
                f" would charge {duration(sum(self._modelled_ms.values()))}."
            )
        options = [f"{k} {v}" for k, v in first.options.chosen.items()]
        options += [f"{len(self.traces)} TPMs"] * (len(self.traces) > 1)
        name = first.header["profile"] + (f" ({', '.join(options)})" if options else "")
        mean = " on average" * summary.has_means
        text = f"{name}: {summary.count} commands take {duration(summary.expected_ms)}{mean}."
        if summary.expected_ms:
            real = ranges.shown(summary.charged_low_ms, summary.charged_high_ms)
            text += f" The real chip's mean is likely {real} ms."
        if self.longest_run_ms:
            text += f" For a single run, allow {duration(ranges.rounded_up(self.longest_run_ms))}."
        return text

    def _print_commands(self) -> None:
        summary = self.summary
        rows = sorted(summary.commands, key=lambda row: -row.expected_ms)
        if self._modelled_ms:
            times = [
                [row.command, row.count, row.charged_ms, self._modelled_ms[row.command]]
                for row in rows
            ]
            total = ["total", summary.count, summary.charged_ms, sum(self._modelled_ms.values())]
            print_table(["command", "count", "real ms", "profile ms"], [*times, total])
            return
        drawn_ms = sum(abs(row.charged_ms - row.expected_ms) for row in rows)
        columns = {
            "command": "command",
            "count": "count",
            "failed": "failed" * any(row.failed for row in rows),
            "expected_ms": "mean ms",
            "charged_ms": "this run ms" * (drawn_ms > _NOTABLE_SHARE * summary.expected_ms),
            "charged_mj": "mJ",
            "basis": "basis",
        }
        fields = [field for field, title in columns.items() if title]
        cells = [[getattr(one, field, "") for field in fields] for one in (*rows, summary)]
        cells[-1][0] = "total"
        print_table([columns[field] for field in fields], cells)

    def _notes(self) -> Iterator[str]:
        summary = self.summary
        if self._modelled_ms:
            yield "Each time includes the swaps that a resource manager made around its command."
        elif summary.charged_ms:
            shares = (f"{ms / summary.charged_ms:.0%} {k}" for k, ms in summary.basis_ms.items())
            yield f"The time is {', '.join(shares)}. {ranges.how_often()}"
        if refused := [row for row in summary.commands if row.refused]:
            names = listing([f"{row.command} ({', '.join(row.refused_for)})" for row in refused])
            yield f"The chip's persona refused {names}. --no-persona turns it off."
        if summary.late:
            yield f"Replies over 1 ms late, because the host was slow or busy: {summary.late}."
        if summary.interrupted:
            yield f"Waits cut short by a time-out, a cancel or a save: {summary.interrupted}."
        if summary.faulted:
            stalls = f"{summary.stall_ms:.1f} ms of stalls"
            yield f"Commands with a fault: {summary.faulted}, with {stalls}."
        if summary.changes:
            yield f"Changes of settings during the run: {summary.changes}; above are the first."
        elif not self.chip:
            yield "The profile that charged this is not installed, or has changed since."


def print_chips(summaries: Sequence[tuple[str, traces.Summary]]) -> None:
    print_table(
        ["profile", "commands", "refused", "mean ms", "real chip ms", "mJ", "% assumed"],
        [
            [
                *(name, one.count, one.refused or None, one.expected_ms),
                *(ranges.shown(one.charged_low_ms, one.charged_high_ms), one.charged_mj),
                round(100 * one.basis_ms["assumed"] / (one.charged_ms or 1)),
            ]
            for name, one in summaries
        ],
        align_right=True,
    )
    overlap = " Where two overlap, either chip may be the faster." * (len(summaries) > 1)
    print_paragraph(ranges.how_often() + overlap)


def print_phases(overviews: Sequence[Overview]) -> None:
    rows: list[Sequence[object]] = []
    metrics: list[Sequence[object]] = []
    for overview in overviews:
        chip = overview.traces[0].header["profile"] if overviews[1:] else None
        metrics += [(chip, *metric) for metric in overview.metrics.items()]
        for mark, tally in overview.phases.items():
            if (one := summary_of(tally)).count:
                name = mark.name + " (not counted)" * (mark.kind == "baseline")
                each_ms = mark.operations and one.expected_ms / mark.operations
                ends = one.expected_ms, one.charged_low_ms, one.charged_high_ms
                rate = ranges.ceiling(mark.operations, *ends)
                rows.append((chip, name, one.count, one.expected_ms, each_ms, rate))
    if rows:
        click.echo()
        print_table(["profile", "phase", "commands", "mean ms", "ms each", "most a second"], rows)
    if metrics:
        click.echo()
        print_table(["profile", "metric", "value"], metrics, decimals=3)

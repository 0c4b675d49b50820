"""The table that says where the time went."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import click

from swtpm_timing import traces
from swtpm_timing._support.messages import printable
from swtpm_timing.cli.output import print_table
from swtpm_timing.errors import InputError
from swtpm_timing.plugin import profile_cache
from swtpm_timing.profiles import Profile
from swtpm_timing.traces import ranges, savings
from swtpm_timing.traces.batches import Batch, batches
from swtpm_timing.traces.patterns import Patterns
from swtpm_timing.traces.summary import Accumulator

_WIDTH = 100


def print_summary(
    all_traces: Sequence[traces.Trace], chip: Profile | None = None
) -> traces.Summary:
    """It ends with the first finding. `chip` is the traces' profile, if that is not installed."""
    patterns = Patterns()
    summary = traces.add_up([_read(trace, patterns) for trace in all_traces])
    first = all_traces[0]
    options = [f"{name} {value}" for name, value in asdict(first.options).items()]
    options += ["persona"] * ("persona" in first.header)
    versions = " and ".join(sorted({trace.header["tpm_version"] for trace in all_traces}))
    several = f", {len(all_traces)} TPMs" if all_traces[1:] else ""
    click.echo(
        f"{printable(first.header['profile'])} (TPM {versions}; {', '.join(options)}){several}\n"
    )
    columns = {
        "command": "command",
        "count": "count",
        "failed": "failed",
        "charged_ms": "charged ms",
        "mean_ms": "mean ms",
        "max_ms": "max ms",
        "delivered_ms": "delivered ms",
        **({} if summary.charged_mj is None else {"charged_mj": "mJ"}),
        "basis": "basis",
    }
    rows = [[getattr(row, field) for field in columns] for row in summary.commands]
    total = ["total", *(getattr(summary, field, "") for field in list(columns)[1:])]
    parts: list[traces.CommandSummary | traces.Summary] = [*summary.commands, summary]
    for cells, one in zip([*rows, total], parts, strict=True):
        cells.append(ranges.shown(one.charged_low_ms, one.charged_high_ms))
    print_table([*columns.values(), "real chip ms"], [*rows, total])
    if summary.charged_ms:
        shares = (
            f"{ms / summary.charged_ms:.0%} {basis}" for basis, ms in summary.basis_ms.items()
        )
        click.echo(f"\nThe charged time is {', '.join(shares)}.")
        click.echo(f"On the real chip it should take {total[-1]} ms, 9 times in 10.")
    if summary.late:
        click.echo(f"Late by over 1 ms, because the host was slow or busy: {summary.late}.")
    if summary.interrupted:
        click.echo(
            f"Cut short by a control message, a save or a closed socket: {summary.interrupted}."
        )
    if summary.faulted:
        click.echo(
            f"Commands with a fault: {summary.faulted}, with {summary.stall_ms:.1f} ms of stalls."
        )
    if summary.changes:
        click.echo(f"Changes of settings during the run: {summary.changes}; above are the first.")
    if finding := _first_finding(first, patterns, chip):
        click.echo("\n" + textwrap.fill(printable(finding), _WIDTH, break_on_hyphens=False))
    return summary


def _read(trace: traces.Trace, patterns: Patterns) -> traces.Summary:
    accumulator = Accumulator()

    def added() -> Iterator[Batch]:
        for batch in batches(trace):
            accumulator.add(batch)
            yield batch

    patterns.add_batches(added(), str(trace.path), "")
    return accumulator.summaries()[0]


def _first_finding(first: traces.Trace, patterns: Patterns, chip: Profile | None) -> str | None:
    try:
        chip = chip or profile_cache.find(first.header["profile"])
        price = savings.price_on(chip, first.options.scale)
        found = savings.savings(patterns, chip.name, price)
        main_cost = savings.main_cost(patterns, chip.name, price, found)
    except InputError:  # The profile is not on this host.
        return None
    return " ".join(filter(None, [main_cost, *(one.text for one in found[:1])]))

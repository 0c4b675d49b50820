from dataclasses import asdict
from pathlib import Path

import click

from swtpm_timing import traces
from swtpm_timing.cli.output import json_option, print_json, print_table


@click.command("summary")
@click.argument("file", type=click.Path(path_type=Path))
@json_option
def command(file: Path, as_json: bool) -> None:
    """Show where the time went, command by command."""
    trace = traces.read(file)
    summary = traces.summarize(trace)
    if as_json:
        print_json({"header": trace.header, **asdict(summary)})
        return

    options = ", ".join(f"{name} {value}" for name, value in asdict(trace.options).items())
    click.echo(f"{trace.header['profile']} (TPM {trace.header['tpm_version']}; {options})\n")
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
    print_table(list(columns.values()), [*rows, total])
    if summary.charged_ms:
        shares = (
            f"{ms / summary.charged_ms:.0%} {basis}" for basis, ms in summary.basis_ms.items()
        )
        click.echo(f"\nThe charged time is {', '.join(shares)}.")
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

from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from swtpm_timing._support.messages import printable
from swtpm_timing.cli import gate, output
from swtpm_timing.studies import comparison, store
from swtpm_timing.studies.comparison import Comparison


@click.command("compare")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@gate.junit_option
@output.json_option
def command(old: Path, new: Path, junit: Path | None, as_json: bool) -> None:
    """Compare two runs by command counts and charged time.

    Each is a folder of results, a trace, or a folder of traces. Ends with status 1 if NEW is worse
    than OLD, breaks a budget or is not finished.
    """
    before, after = store.load(old), store.load(new)
    found = comparison.compare(before, after)
    if as_json:
        output.print_json({"format": comparison.FORMAT, **asdict(found)})
    else:
        _print(found)
    gate.conclude(after.manifest.name, found.checks, junit)


def _print(found: Comparison) -> None:
    for subject, changes in groupby(found.changes, lambda change: change.subject):
        click.echo(f"{printable(subject)}\n")
        output.print_table(
            ("command", "old calls", "new calls", "old ms", "new ms", "change ms", ""),
            [
                (
                    change.command or "all",
                    *(_whole(change.old_count), _whole(change.new_count)),
                    *(change.old_charged_ms, change.new_charged_ms),
                    change.new_charged_ms - change.old_charged_ms,
                    "REGRESSION" if change.regression else "",
                )
                for change in changes
            ],
        )
        for growth in found.phases:
            if growth.subject == subject:
                click.echo(printable(f"Grew {growth}"))
        click.echo()
    for check in found.checks:
        if check.verdict == "skipped":
            output.warn(printable(f"{check.subject} was not compared: {check.detail}"))
    passed = sum(check.verdict == "passed" for check in found.checks)
    click.echo(f"{passed} of {len(found.checks)} checks passed.")


def _whole(count: float) -> float:
    return int(count) if count.is_integer() else count

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

import click

from swtpm_timing._support import outfile
from swtpm_timing.cli import output
from swtpm_timing.errors import InputError
from swtpm_timing.studies import store
from swtpm_timing.studies.reports import report, text
from swtpm_timing.studies.results import Results

_FORMATS = ("table", "json", "csv", "csv-commands", "markdown", "html")
_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".htm": "html"}


@click.command("report")
@click.argument(
    "sources", metavar="RESULTS|TRACE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="csv has a row for each phase, csv-commands for each command in it."
    "  [default: as the output's suffix says, or else table]",
)
@click.option(
    "-o",
    "--output",
    "target",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write to this file.  [default: standard output]",
)
@output.json_option
def command(
    sources: tuple[Path, ...], form: str | None, target: Path | None, as_json: bool
) -> None:
    """Report on the folder that `study run` made, or on traces or a folder of them."""
    if as_json and form not in (None, "json"):
        raise InputError(f"--json and --format {form} contradict each other")
    if target and target.exists() and any(one.exists() and target.samefile(one) for one in sources):
        raise InputError(f"{target} is the input: choose another file for the report")
    suffix = target.suffix.lower() if target else ""
    form = "json" if as_json else form or _BY_SUFFIX.get(suffix, "table")
    results = store.load(*sources)
    with outfile.replacing(target) if target else nullcontext(sys.stdout) as file:
        _write(file, results, form)


def _write(file: TextIO, results: Results, form: str) -> None:
    if form == "csv":
        text.write_phases(file, results)
    elif form == "csv-commands":
        text.write_commands(file, results)
    elif form == "json":
        file.write(json.dumps(report.build(results).as_json(), indent=2, allow_nan=False) + "\n")
    elif form == "html":
        from swtpm_timing.studies.reports import page  # matplotlib is slow to load

        file.write(page.render(report.build(results)))
    else:
        style = text.Markdown() if form == "markdown" else text.Terminal()
        file.write(text.render(report.build(results), style))

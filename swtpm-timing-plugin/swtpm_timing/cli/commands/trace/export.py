import sys
from pathlib import Path

import click

from swtpm_timing import traces
from swtpm_timing._support.outfile import replacing
from swtpm_timing.errors import InputError
from swtpm_timing.traces.export import FORMATS


@click.command("export")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="By default perfetto for an output that ends in .json, and else csv.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="By default, print it.")
def command(file: Path, kind: str | None, output: Path | None) -> None:
    """Write a trace as CSV, or as a timeline for Perfetto."""
    trace = traces.read(file)
    write = FORMATS[kind or ("perfetto" if output and output.suffix.lower() == ".json" else "csv")]
    if not output:
        write(trace, sys.stdout)
        return
    if output.exists() and output.samefile(file):
        raise InputError(f"{output} is the trace itself; name another file")
    with replacing(output) as destination:
        write(trace, destination)

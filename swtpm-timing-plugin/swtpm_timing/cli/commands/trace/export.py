import sys
from collections.abc import Sequence
from pathlib import Path

import click

from swtpm_timing import traces
from swtpm_timing._support.outfile import replacing
from swtpm_timing.cli.option_flags import traces_argument
from swtpm_timing.errors import InputError
from swtpm_timing.traces.export import FORMATS


@click.command("export")
@traces_argument
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="By default perfetto for an output that ends in .json, and else csv.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="By default, print it.")
def command(files: Sequence[Path], kind: str | None, output: Path | None) -> None:
    """Write traces as CSV, or as a timeline for Perfetto. A TRACE may be a folder of traces."""
    found = traces.read_all(files)
    write = FORMATS[kind or ("perfetto" if output and output.suffix.lower() == ".json" else "csv")]
    if not output:
        write(found, sys.stdout)
        return
    if output.exists() and any(output.samefile(trace.path) for trace in found):
        raise InputError(f"{output} is the trace itself; name another file")
    with replacing(output) as destination:
        write(found, destination)

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from swtpm_timing import traces
from swtpm_timing.cli.option_flags import traces_argument
from swtpm_timing.cli.output import json_option, print_json
from swtpm_timing.cli.summary_output import print_summary
from swtpm_timing.traces.settings import require_alike


@click.command("summary")
@traces_argument
@json_option
def command(files: Sequence[Path], as_json: bool) -> None:
    """Show where the time went, command by command. A TRACE may be a folder of traces."""
    found = traces.read_all(files)
    require_alike(found)
    if as_json:
        summary = traces.add_up(map(traces.summarize, found))
        paths = [str(trace.path) for trace in found]
        print_json({"header": found[0].header, "traces": paths, **asdict(summary)})
    else:
        print_summary(found)

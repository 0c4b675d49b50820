from dataclasses import asdict
from pathlib import Path

import click

from swtpm_timing import profiles
from swtpm_timing.cli import completion
from swtpm_timing.cli.output import json_option, print_json, print_table
from swtpm_timing.measuring import operations

_MARKS = {"measured": "", "derived": "~", "assumed": "?"}


@click.command("compare")
@click.argument(
    "names", nargs=-1, required=True, metavar="NAME|FILE...", shell_complete=completion.profiles
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw them, as .png, .svg or .pdf.",
)
@json_option
def command(names: tuple[str, ...], plot: Path | None, as_json: bool) -> None:
    """Set chips' mean times for common operations side by side."""
    chips = {name: operations.times(profiles.load(name)) for name in names}
    if plot:
        from swtpm_timing.measuring.operations_plot import draw

        draw(chips, plot)
    if as_json:
        print_json([{"profile": n, "operations": list(map(asdict, t))} for n, t in chips.items()])
        return
    cells = {
        (time.operation, name): f"{_MARKS[time.basis]}{time.mean_ms:.1f}"
        for name, times in chips.items()
        for time in times
    }
    rows = [[op, *(cells.get((op, name)) for name in chips)] for op in operations.OPERATIONS]
    print_table(["mean ms", *chips], [row for row in rows if any(row[1:])], align_right=True)
    click.echo("\nMeasured on that chip, unless marked ~ (derived from it) or ? (assumed).")

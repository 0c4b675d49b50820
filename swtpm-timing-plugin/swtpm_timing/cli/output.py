"""How commands print: results on standard output, progress and warnings on standard error."""

import json
from collections.abc import Iterable, Sequence

import click

from swtpm_timing._support.messages import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    decimals: int = 1,
    align_right: bool = False,
) -> None:
    """Print rows with numbers to the right, text as it is, and a dash for None.

    With `align_right`, every column but the first goes to the right.
    """
    from tabulate import tabulate  # slow to import

    rows = list(rows)
    columns = list(zip(*rows, strict=True))
    numeric = [any(isinstance(cell, int | float) for cell in column) for column in columns]
    if align_right:
        numeric[1:] = [True] * len(numeric[1:])
    click.echo(
        tabulate(
            [[_text(cell, decimals) for cell in row] for row in rows],
            headers,
            colalign=["right" if is_numeric else "left" for is_numeric in numeric],
            disable_numparse=True,
        )
    )


def progress(message: str) -> None:
    click.echo(f"==> {message}", err=True)


def warn(message: str) -> None:
    click.echo(f"swtpm-timing: warning: {message}", err=True)


def _text(cell: object, decimals: int) -> str:
    if cell is None:
        return "-"
    return f"{cell:z.{decimals}f}" if isinstance(cell, float) else printable(str(cell))

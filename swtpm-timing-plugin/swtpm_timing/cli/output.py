"""How commands print: results on standard output, progress and warnings on standard error."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click

from swtpm_timing._support.messages import WIDTH, paragraph, printable, table

_COUNT = re.compile(r" s so far$|^\[\d+/\d+\] .*: done")
_has_counted = False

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

    A column without any value is left out. With `align_right`, all but the first go to the right.
    """
    columns = [
        one
        for one in zip(headers, *rows, strict=True)
        if not one[1:] or any(cell not in (None, "") for cell in one[1:])
    ]
    alignments = [
        "right" if (align_right and at) or any(isinstance(c, int | float) for c in one) else "left"
        for at, one in enumerate(columns)
    ]
    head, *body = zip(*columns, strict=True)
    texts = [[_text(cell, decimals) for cell in row] for row in body]
    click.echo(table(list(map(str, head)), texts, alignments))


def print_paragraph(text: str) -> None:
    click.echo(f"\n{paragraph(text)}")


def progress(message: str) -> None:
    """A log gets every line. On a terminal, a count or a time replaces the one before it."""
    global _has_counted  # noqa: PLW0603
    is_count = sys.stderr.isatty() and bool(_COUNT.search(message))
    line = f"==> {message}"
    if is_count:
        line = "\x1b[A\x1b[K" * _has_counted + textwrap.shorten(line, WIDTH - 1, placeholder=" ...")
    _has_counted = is_count
    say(line, err=True)


def say(text: str = "", *, err: bool = False) -> None:
    """Print prose. Only a terminal gets it wrapped, so that a log can be searched."""
    if (sys.stderr if err else sys.stdout).isatty() and not text.startswith("\x1b"):
        wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
        text = "\n".join(one if one[:1] == " " else wrapper.fill(one) for one in text.split("\n"))
    click.echo(text, err=err)


def warn(message: str) -> None:
    say(f"swtpm-timing: warning: {message}", err=True)


def _text(cell: object, decimals: int) -> str:
    if cell is None:
        return "-"
    return f"{cell:z.{decimals}f}" if isinstance(cell, float) else printable(str(cell))

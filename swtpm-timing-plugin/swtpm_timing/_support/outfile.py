"""Writes users' files so that a failure half-way loses nothing."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from swtpm_timing.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yield a new text file, which takes the place of `path` once the block has succeeded."""
    in_place = path.exists() and not path.is_file()  # /dev/stdout, or a pipe
    target = path.resolve()
    partial = path if in_place else target.with_name(f".{target.name}.{os.getpid()}")
    try:
        file = partial.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not in_place:
            partial.replace(target)
    finally:
        if not in_place:
            partial.unlink(missing_ok=True)


def write(path: Path, content: bytes, mode: int) -> None:
    """Replace a file by renaming, so that whoever has it open or opens it sees a whole one."""
    with replacing(path) as file:
        file.buffer.write(content)
        os.fchmod(file.fileno(), mode)


def write_csv(file: TextIO, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV in which no spreadsheet takes a text for a formula."""
    # The csv module quotes only the line ends that it writes itself, and a bare CR ends a row too.
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\r\n")
    for row in itertools.chain([headers], rows):
        writer.writerow(map(_as_text, row))
        file.write(line.getvalue()[:-2] + "\n")
        line.truncate(line.seek(0))


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell

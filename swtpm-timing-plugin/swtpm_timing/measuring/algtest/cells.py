"""Rows and numbers, as the tool writes them and as a spreadsheet saves them again."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from swtpm_timing.errors import InputError


def rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each row that is not empty, and where it is."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield f"{path}: line {reader.line_num}", cells
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num}: {error}") from None


def delimiter_after(label: str, text: str) -> str | None:
    """Return the separator that follows a label which the file is known to have."""
    found = re.search(rf"""{label}["' ]*([;,\t|])""", text, re.IGNORECASE)
    return found[1] if found else None


def decimal(text: str, place: str) -> float:
    """Read a number that has a decimal point or a decimal comma, and no other separator."""
    if not re.fullmatch(r"(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?\d\d?)?", text):
        raise InputError(f"{place}: must be a plain number such as 56.17, not {text!r:.40}")
    return float(text.replace(",", "."))

"""Reads the text files that users hand in."""

import io
from pathlib import Path
from typing import BinaryIO

from swtpm_timing.errors import InputError

MAX_BYTES = 1 << 20


def read_text(source: Path | BinaryIO, limit: int = MAX_BYTES) -> str:
    """Return a UTF-8 file, or standard input, without a BOM and with plain line ends."""
    name = source if isinstance(source, Path) else "standard input"
    try:
        binary = source.open("rb") if isinstance(source, Path) else source
        with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    if len(text) > limit:
        raise InputError(f"{name}: larger than the limit of {limit >> 20} MiB")
    return text

"""Reads the text files that users hand in."""

from pathlib import Path

from swtpm_timing.errors import InputError

MAX_BYTES = 1 << 20


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Return a UTF-8 file's text, without a BOM and with plain line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(text) > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
    return text

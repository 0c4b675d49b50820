"""Checks that a new profile can be written, before the long work that makes it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing._support import outfile
from swtpm_timing.errors import Error, InputError

_ROOM_BYTES = 1 << 18


@contextmanager
def reserved(path: Path, *, replace: bool = False) -> Iterator[Callable[[str], object]]:
    """Yield a function that takes the text. An old file stays as it is until the block succeeds."""
    if path.suffix.lower() == ".pro":
        raise InputError(f"{path}: the profile will be TOML; give it a name that ends in .toml")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file; name a file such as my-chip.toml")
    if path.exists() and not replace:
        raise InputError(f"{path}: exists already; choose another name, or add --force")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"{path}: cannot be written: its folder is missing or read-only")
    with outfile.replacing(path) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, _ROOM_BYTES)  # so that a full disk shows now
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        yield file.write
        file.truncate()
        if path.exists() and not replace:
            kept = Path(file.name).rename(f"{file.name}.toml")
            raise Error(f"{path} has been created meanwhile; the new profile is in {kept}")

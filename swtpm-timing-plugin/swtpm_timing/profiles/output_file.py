"""A place for a new profile, made sure of before the work that leads up to it."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing.errors import Error, InputError

_ROOM_BYTES = 1 << 18


@contextmanager
def reserved(path: Path, *, replace: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that writes the file, all at once. Until then an old file stays as it is."""
    if path.suffix.lower() == ".pro":
        raise InputError(f"{path}: the profile will be TOML; give it a name that ends in .toml")
    target = Path(os.path.realpath(path))
    draft = target.parent / f".swtpm-timing-{secrets.token_hex(4)}.draft"
    keep_draft = False

    def check() -> None:
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: not a plain file; name a file such as my-chip.toml")
        if target.exists() and not replace:
            raise InputError(f"{path}: exists already; choose another name, or add --force")

    def write(text: str) -> None:
        nonlocal keep_draft
        with draft.open("r+", encoding="utf-8") as file:
            file.write(text)
            file.truncate()
        try:
            check()
            draft.replace(target)
        except (InputError, OSError) as error:
            keep_draft = True
            raise Error(f"{error}; the new profile is in {draft}") from None

    try:
        try:
            check()
            with draft.open("xb") as file:
                file.write(bytes(_ROOM_BYTES))  # so that a full disk shows now
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from None
        yield write
    finally:
        if not keep_draft and draft.is_file():
            draft.unlink()

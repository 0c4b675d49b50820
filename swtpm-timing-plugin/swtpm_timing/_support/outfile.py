"""Writes users' files so that a failure half-way loses nothing."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from swtpm_timing.errors import InputError


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[TextIO]:
    """Yield a new text file, which takes the place of `path` once the block has succeeded.

    Only its owner can read a `private` one. No file becomes more open than the one it replaces.
    Under sudo it belongs to the user who typed that, unless it is a setting in /etc.
    """
    is_setting = path.resolve().is_relative_to("/etc")
    with _replacing(path, private, None if is_setting else _sudo_user()) as file:
        yield file


@contextmanager
def _replacing(path: Path, private: bool, owner: tuple[int, int] | None) -> Iterator[TextIO]:
    in_place = path.exists() and not path.is_file()  # /dev/stdout, or a pipe
    target = path.resolve()
    partial = path if in_place else target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        mode = (0o600 if private else 0o666) & (path.stat().st_mode if path.exists() else 0o777)
        flags = os.O_WRONLY | (0 if in_place else os.O_CREAT | os.O_EXCL)
        file = os.fdopen(os.open(partial, flags, mode), "w", encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            if owner and not in_place:
                with suppress(PermissionError):  # Some file systems have no owners.
                    os.fchown(file.fileno(), *owner)
            yield file
        if not in_place:
            partial.replace(target)
    finally:
        if not in_place:
            partial.unlink(missing_ok=True)


def write(path: Path, content: bytes, mode: int) -> None:
    """Replace a file by renaming, so that whoever has it open or opens it sees a whole one."""
    with _replacing(path, private=True, owner=None) as file:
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


def make_private(path: Path) -> None:
    """Let only the user read a kept file or folder."""
    path.chmod(0o700 if path.is_dir() else 0o600)
    hand_over(path)


def hand_over(path: Path) -> None:
    """Under sudo, give a result, or a folder of them, to the user who typed it."""
    if (owner := _sudo_user()) and (path.is_dir() or path.is_file()):
        for one in (path, *path.rglob("*")):
            with suppress(PermissionError):  # Some file systems have no owners.
                os.lchown(one, *owner)


def _sudo_user() -> tuple[int, int] | None:
    if os.geteuid() or "SUDO_UID" not in os.environ:
        return None
    return int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", "-1"))


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Make a folder for results. One that exists keeps its owner."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        hand_over(path)

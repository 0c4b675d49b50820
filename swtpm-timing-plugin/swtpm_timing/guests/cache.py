"""Folders that are costly to make, kept under a digest of what they were made from."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from swtpm_timing._support.messages import Progress

VARIABLE = "SWTPM_TIMING_CACHE"
KEEP_UNUSED_S = 30 * 24 * 3600

# Part of every key. Raise it when the same inputs come to give another entry.
_FORMAT = 2


def folder() -> Path:
    usual = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(VARIABLE) or f"{usual}/swtpm-timing").absolute()


def entries() -> Path:
    # They hold ssh keys, and for a time whole root file systems.
    (path := folder() / "entries").mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def contents(root: Path) -> list[tuple[str, str]]:
    """Return the name and digest of each file under `root`, as inputs of an entry."""
    files = (path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return sorted((str(path.relative_to(root)), file_digest(path)) for path in files)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry(
    name: str, inputs: Iterable[object], make: Callable[[Path], None], progress: Progress
) -> Path:
    """Return the folder that `make` fills, calling it only if none exists for these inputs.

    An entry appears whole, by a rename, and never changes. Of several processes that want it, one
    makes it while the others wait.
    """
    key = hashlib.sha256(repr([_FORMAT, *inputs]).encode()).hexdigest()[:16]
    path = entries() / f"{name}-{key}"
    if not path.is_dir():
        with Path(f"{path}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another process that makes {name}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.is_dir():
                _make(path, make)
                _drop_unused()
    path.touch()
    return path


def _make(path: Path, make: Callable[[Path], None]) -> None:
    partial = Path(f"{path}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # of a process that was killed
    partial.mkdir()
    try:
        make(partial)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _drop_unused() -> None:
    for lock in entries().glob("*.lock"):
        path = lock.with_suffix("")
        if path.is_dir() and path.stat().st_mtime < time.time() - KEEP_UNUSED_S:
            # Renamed first, so that nobody finds half of it.
            shutil.rmtree(path.rename(f"{path}.unused"))

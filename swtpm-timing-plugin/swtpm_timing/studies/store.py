"""A study's folder of results.

    study.json                 the cells that were asked for
    profiles/                  a copy of each profile that was given as a file
    cells/ID/                  a finished cell: cell.json, and each guest's trace and console log
    cells/ID.failed/           a cell that failed: error.txt, and the same logs

A cell's folder appears whole, by a rename, so an interruption costs only the cell that was running.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from swtpm_timing import traces
from swtpm_timing._support import formats, outfile
from swtpm_timing._support.textfile import read_text
from swtpm_timing.errors import Error, InputError, blamed
from swtpm_timing.profiles import Profile, toml_writer
from swtpm_timing.studies.results import (
    FORMAT,
    Cell,
    Finished,
    Manifest,
    Outcome,
    Results,
)
from swtpm_timing.studies.trace_results import of_traces

MANIFEST = "study.json"
OUTCOME = "cell.json"
ERROR = "error.txt"
MAX_BYTES = 64 << 20

_PROFILES = "profiles"
_TRACE = ".trace.jsonl"
_T = TypeVar("_T")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, cell: Cell) -> bool:
        return self.place_of(cell).is_dir()

    def place_of(self, cell: Cell, suffix: str = "") -> Path:
        return self.folder / "cells" / f"{cell.id}{suffix}"

    def failure_of(self, cell: Cell) -> str | None:
        path = self.place_of(cell, ".failed") / ERROR
        return path.read_text("utf-8", "replace") if path.exists() else None

    def forget(self, cell: Cell) -> None:
        if self.has(cell):
            shutil.rmtree(self.place_of(cell).rename(self._cleared(cell, ".partial")))

    @contextmanager
    def filling(self, cell: Cell) -> Iterator[Path]:
        """Yield a folder, for `OUTCOME` or `ERROR` and the logs, and then put it in its place."""
        partial = self._cleared(cell, ".partial")
        partial.mkdir(parents=True)
        try:
            yield partial
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            failed = self._cleared(cell, ".failed")
            partial.rename(failed if (partial / ERROR).exists() else self.place_of(cell))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def results(self) -> Results:
        manifest = read(self.folder / MANIFEST, Manifest)
        if len({cell.id for cell in manifest.cells}) < len(manifest.cells):
            raise InputError(f"{self.folder / MANIFEST}: a cell is listed twice")
        finished, failures = [], {}
        for cell in manifest.cells:
            if self.has(cell):
                place = self.place_of(cell)
                outcome = read(place / OUTCOME, Outcome)
                if outcome.cell != cell:
                    raise InputError(
                        f"{place / OUTCOME}: this is not the cell that {MANIFEST} names"
                    )
                guests = {guest for phase in outcome.result.phases for guest in phase.seqs}
                files = {guest: place / f"{guest}{_TRACE}" for guest in sorted(guests)}
                finished.append(Finished(outcome, files))
            elif failure := self.failure_of(cell):
                failures[cell.id] = failure
        copies = sorted((self.folder / _PROFILES).glob("*.toml"))
        return Results(manifest, finished, failures, copies)

    def _cleared(self, cell: Cell, suffix: str) -> Path:
        shutil.rmtree(self.place_of(cell, suffix), ignore_errors=True)
        return self.place_of(cell, suffix)


@contextmanager
def opened(
    folder: Path, manifest: Manifest, own_profiles: Iterable[Profile] = ()
) -> Iterator[Store]:
    """Take a folder for one run. Cells of earlier runs stay, also those no longer asked for."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another study is running in {folder}: wait, or use -o") from None
        if (folder / MANIFEST).exists():
            read(folder / MANIFEST, Manifest)
        elif any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files: give the results a folder of their own")
        write(folder / MANIFEST, manifest)
        shutil.rmtree(folder / _PROFILES, ignore_errors=True)
        for profile in own_profiles:
            toml_writer.write_whole(profile, folder / _PROFILES / f"{profile.name}.toml")
        (folder / "cells").mkdir(exist_ok=True)
        yield Store(folder)
    finally:
        os.close(lock)


def load(path: Path, *more_traces: Path) -> Results:
    """Read a folder of results; or traces, and folders of them, as a study of one cell."""
    if path.name == MANIFEST:
        path = path.parent
    if path.suffix.lower() == ".toml":
        raise InputError(f"{path} is a study file: give the folder that `study run` made of it")
    if more_traces or not path.is_dir():
        return of_traces(traces.read_all([path, *more_traces]), path.name)
    if (path / MANIFEST).exists():
        return Store(path).results()
    if not any(path.glob("*.jsonl")):
        raise InputError(f"{path} holds no results of a study: it has no {MANIFEST}, and no trace")
    return of_traces(traces.read_all([path]), path.absolute().name)


def write(path: Path, value: Manifest | Outcome) -> None:
    with outfile.replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")


def read(path: Path, kind: type[_T]) -> _T:
    content = read_text(path, MAX_BYTES)
    try:
        with blamed(path):
            return formats.decode_json(content, kind, FORMAT)
    except ValueError as error:
        raise InputError(f"{path}: not a study's result: {error}") from None

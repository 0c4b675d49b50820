"""A study's folder of results.

    study.json                 the cells that were asked for
    study.toml                 a copy of the study file
    profiles/                  a copy of each profile that was given as a file
    cells/ID/                  a finished cell: cell.json, and each guest's trace, console, packages
    cells/ID.failed/           a cell that failed: error.txt, and the same logs

A cell's folder appears whole, by a rename, and only then does the one that it replaces go. So an
interruption costs only the cell that was running. While ID.failed/ exists, ID/ is out of date.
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
from swtpm_timing._support.formats import read_text
from swtpm_timing._support.outfile import make_private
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
from swtpm_timing.studies.trace_results import completed, of_traces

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

    def fingerprint_of(self, cell: Cell) -> str | None:
        """Return what a cell ran on, if it has a result that is up to date."""
        if not self.has(cell) or self.failure_of(cell):
            return None
        return read(self.place_of(cell) / OUTCOME, Outcome).fingerprint

    def outdate(self, cell: Cell) -> None:
        """Keep a cell's result, but let no gate pass on it until the cell has run again."""
        if self.has(cell) and not self.failure_of(cell):
            with self.filling(cell) as folder:
                (folder / ERROR).write_text("it was to run again, and has not")

    @contextmanager
    def filling(self, cell: Cell) -> Iterator[Path]:
        """Yield a folder, for `OUTCOME` or `ERROR` and the logs, and then put it in its place."""
        partial, place = self._cleared(cell, ".partial"), self.place_of(cell)
        partial.mkdir(0o700, parents=True)
        try:
            yield partial
            for path in partial.iterdir():
                make_private(path)
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            make_private(partial)
            if (partial / ERROR).exists():
                place = self.place_of(cell, ".failed")
            replaced = place.with_name(f"{place.name}.old")
            shutil.rmtree(replaced, ignore_errors=True)
            if place.exists():
                place.rename(replaced)
            partial.rename(place)
            shutil.rmtree(replaced, ignore_errors=True)
            if not place.suffix:
                self._cleared(cell, ".failed")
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
            if failure := self.failure_of(cell):
                failures[cell.id] = failure
        copies = sorted((self.folder / _PROFILES).glob("*.toml"))
        return completed(Results(manifest, finished, failures, copies))

    def _cleared(self, cell: Cell, suffix: str) -> Path:
        shutil.rmtree(self.place_of(cell, suffix), ignore_errors=True)
        return self.place_of(cell, suffix)


@contextmanager
def opened(
    folder: Path,
    manifest: Manifest,
    own_profiles: Iterable[Profile] = (),
    study: Path | None = None,
) -> Iterator[Store]:
    """Take a folder for one run. Cells of earlier runs stay, also those no longer asked for."""
    outfile.make_folder(folder)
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
        if study:
            outfile.write(folder / "study.toml", study.read_bytes(), 0o600)
        outfile.make_folder(folder / "cells")
        for name in ("study.toml", _PROFILES):
            outfile.hand_over(folder / name)
        for replaced in folder.glob("cells/*.old"):  # of a run that was killed between two renames
            if replaced.with_suffix("").exists():
                shutil.rmtree(replaced)
            else:
                replaced.rename(replaced.with_suffix(""))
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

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
from swtpm_timing.scenarios.results import Phase, Result
from swtpm_timing.studies.results import (
    FORMAT,
    Cell,
    Finished,
    Manifest,
    Outcome,
    Results,
    Workload,
)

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


def load(path: Path) -> Results:
    """Read a folder of results, or a trace as a study of one cell."""
    if path.name == MANIFEST:
        path = path.parent
    if path.suffix.lower() == ".toml":
        raise InputError(f"{path} is a study file: give the folder that `study run` made of it")
    if not path.is_dir():
        return _of_trace(traces.read(path))
    if not (path / MANIFEST).exists():
        raise InputError(f"{path} holds no results of a study: it has no {MANIFEST}")
    return Store(path).results()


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


def _of_trace(trace: traces.Trace) -> Results:
    first, last = None, None

    def watched() -> Iterator[traces.Record]:
        nonlocal first, last
        for last in trace:
            first = first or last
            yield last

    tpm = traces.summarize(watched())
    if first is None or last is None:
        raise InputError(f"{trace.path}: the trace holds no command")
    header, options = trace.header, trace.options
    elapsed_ms = max((last.time - first.time) * 1000 + last.delivered_ms, tpm.delivered_ms)
    phase = Phase(
        name="all",
        kind="trusted",
        refusal=None,
        elapsed_ms=elapsed_ms,
        other_ms=elapsed_ms - tpm.delivered_ms,
        tpm=tpm,
        seqs={"tpm": (1, tpm.count + 1)},
        time=first.time,
    )
    version, profile, digest = header["tpm_version"], header["profile"], header["digest"]
    result = Result("trace", version, profile, digest, options, {}, "", "", [phase], tpm, {})
    cell = Cell("0" * 16, Workload("trace", version, {}), profile, digest, options, 1)
    outcome = Outcome(
        cell=cell, host="", finished_at="", versions=header.get("versions", {}), result=result
    )
    manifest = Manifest(name=trace.path.name, cells=[cell])
    return Results(manifest, [Finished(outcome, {"tpm": trace.path})])

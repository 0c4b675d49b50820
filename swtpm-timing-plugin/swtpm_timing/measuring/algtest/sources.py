"""Finds the results in whichever file or folder of a run the user names."""

import zipfile
from pathlib import Path

from swtpm_timing._support.textfile import read_text
from swtpm_timing.errors import InputError
from swtpm_timing.measuring.algtest import details, summaries, wolftpm
from swtpm_timing.measuring.algtest.run import Run
from swtpm_timing.tpm import getcap


def read(source: Path) -> Run:
    if source.is_dir():
        run = _read_folder(source)
    elif source.is_file() and zipfile.is_zipfile(source):
        raise InputError(f"{source}: this is an archive; unzip it and give the folder")
    elif wolftpm.is_its_output(text := read_text(source)):
        run = wolftpm.read(source, text)
    elif "operation" not in text.lower() and getcap.properties(text):
        raise InputError(
            f"{source}: this is what tpm2_getcap prints, and holds no times;"
            f" `swtpm-timing profiles match {source}` finds that chip's profile"
        )
    else:
        run = summaries.read(source)
    if not run.results:
        raise InputError(f"{source}: no known test succeeded in this run, so it has no times")
    return run


def _read_folder(folder: Path) -> Run:
    if details.files(folder):
        return details.read(folder)
    found = [*folder.glob("performance.yaml")] or [*folder.glob("performance/*.csv")]
    summary = summaries.read(found[0]) if len(found) == 1 else None
    if details.files(folder / "detail"):
        return _completed(details.read(folder / "detail"), summary)
    if not summary:
        raise InputError(
            f"{folder}: not the folder of one tpm2-algtest run: it has no performance.yaml,"
            " no Perf_*.csv, and no detail folder with such files"
        )
    return summary


def _completed(run: Run, summary: Run | None) -> Run:
    """Fill in from the summary any test that a copy of the detail folder lacks."""
    if summary:
        run.results = summary.results | run.results
        run.chip = run.chip if run.chip.manufacturer else summary.chip
    return run

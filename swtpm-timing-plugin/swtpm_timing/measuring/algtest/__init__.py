"""Reads the results of tpm2-algtest (https://github.com/crocs-muni/tpm2-algtest)."""

import zipfile
from pathlib import Path

from swtpm_timing._support.formats import read_text
from swtpm_timing.errors import InputError
from swtpm_timing.measuring.algtest import results, summaries, wolftpm
from swtpm_timing.measuring.algtest.results import BenchmarkRun, Timing
from swtpm_timing.tpm import capabilities

__all__ = ["BenchmarkRun", "Timing", "read"]


def read(source: Path) -> BenchmarkRun:
    if source.is_dir():
        run = _read_folder(source)
    elif source.is_file() and zipfile.is_zipfile(source):
        raise InputError(f"{source}: this is an archive; unzip it and give the folder")
    elif wolftpm.is_its_output(text := read_text(source)):
        run = wolftpm.read(source, text)
    elif "operation" not in text.lower() and capabilities.getcap_properties(text):
        raise InputError(
            f"{source}: this is what tpm2_getcap prints, and holds no times;"
            f" `swtpm-timing profiles match {source}` finds that chip's profile"
        )
    else:
        run = summaries.read(source)
    if not run.results:
        raise InputError(f"{source}: no known test succeeded in this run, so it has no times")
    return run


def _read_folder(folder: Path) -> BenchmarkRun:
    if results.files(folder):
        return results.read(folder)
    found = [*folder.glob("performance.yaml")] or [*folder.glob("performance/*.csv")]
    summary = summaries.read(found[0]) if len(found) == 1 else None
    if results.files(folder / "detail"):
        return _completed(results.read(folder / "detail"), summary)
    if not summary:
        raise InputError(
            f"{folder}: not the folder of one tpm2-algtest run: it has no performance.yaml,"
            " no Perf_*.csv, and no detail folder with such files"
        )
    return summary


def _completed(run: BenchmarkRun, summary: BenchmarkRun | None) -> BenchmarkRun:
    """Fill in from the summary any test that a copy of the detail folder lacks."""
    if summary:
        run.results = summary.results | run.results
        run.chip = run.chip if run.chip.manufacturer else summary.chip
    return run

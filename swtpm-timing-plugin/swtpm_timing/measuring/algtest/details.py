"""Reads a detail folder: a file for each test, with a row for each call, in seconds."""

import re
import statistics
from pathlib import Path

from swtpm_timing._support.textfile import read_text
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.measuring.algtest import cells, names
from swtpm_timing.measuring.algtest.run import MAX_MS, Result, Run
from swtpm_timing.tpm import getcap
from swtpm_timing.tpm.identity import Chip

# Windows has no colon in its file names, and each unzip program puts something else there.
_FILE_NAME = re.compile(
    rf"Perf_({'|'.join(sorted(names.COMMANDS, key=len, reverse=True))})(?:(?:%3A|[\W_])(.*))?",
    re.IGNORECASE,
)
_COLUMNS = ("duration", "duration_extra", "return_code")


def files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[Pp]erf_*.[Cc][Ss][Vv]"))


def read(folder: Path) -> Run:
    with blamed(folder):
        properties = getcap.properties(_capability(folder, "properties-fixed"))
    lists = {k: getcap.listed(k, _capability(folder, name)) for k, name in getcap.FILES.items()}
    run = Run(Chip.from_properties(properties), properties=properties, lists=lists)
    for path in files(folder):
        named = _FILE_NAME.fullmatch(path.stem)
        test = named and names.identified(named[1], named[2].split("_") if named[2] else [])
        if not test:
            run.unknown.append(path.name)
            continue
        times, extra_times = _samples(path)
        run.add(test, _result(times), str(path))
        if (first := names.first_phase(test)) and extra_times:
            run.add(first, _result(extra_times), str(path))
    return run


def _result(samples_ms: list[float]) -> Result:
    return Result(statistics.fmean(samples_ms or [0]), len(samples_ms), samples_ms)


def _samples(path: Path) -> tuple[list[float], list[float]]:
    """Return the times of the calls that succeeded, and those of the commands before them."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path}: the file is empty; copy it again, or remove it")
    delimiter = cells.delimiter_after(r"(?:duration|return.code)", text) or ","
    rows = cells.rows(path, text, delimiter)
    headers = (["_".join(cell.lower().split()) for cell in row] for _, row in rows)
    header = next((row for row in headers if {"duration", "return_code"} <= set(row)), None)
    if not header or any(header.count(column) > 1 for column in _COLUMNS):
        raise InputError(f"{path}: expected one column `duration` and one `return_code`")
    times, extra_times, widths = [], [], []
    for place, row in rows:
        values = dict(zip(header, row, strict=False))
        code = values.get("return_code", "")
        if not re.fullmatch("(0x)?[0-9a-f]+", code, re.IGNORECASE) or any(row[len(header) :]):
            raise InputError(f"{place}: does not fit the columns; the file is cut off or damaged")
        widths.append(len(code))
        if int(code, 16) == 0:
            times.append(_milliseconds(values, "duration", place))
            if not times[-1]:
                raise InputError(f"{place}: duration: is 0 for a call that succeeded")
            extra_times.append(_milliseconds(values, "duration_extra", place))
    if len(widths) > 1 and widths[-1] < min(widths[:-1]) and not text.endswith("\n"):
        raise InputError(f"{path}: the last line is cut off; copy the file again")
    return times, extra_times if all(extra_times) else []


def _milliseconds(values: dict[str, str], column: str, place: str) -> float:
    time_ms = 1000 * cells.decimal(values.get(column, "0"), f"{place}: {column}")
    if time_ms > MAX_MS:
        raise InputError(f"{place}: {column}: {values[column]} seconds is more than an hour")
    return time_ms


def _capability(folder: Path, name: str) -> str:
    """Return what `tpm2_getcap NAME` printed. The file's prefix depends on the tool's version."""
    return "".join(map(read_text, sorted(folder.glob(f"*{name}.txt"))))

"""Each trace command on a trace, in the column "stock", and on one ten times as long."""

import tempfile
from pathlib import Path

from tools.bench import long_traces
from tools.bench.result import Result


def run() -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        lines = ["trace summary", "trace reprice --all", "trace check --all"]
        lines += [f"trace export -o {folder}/{name}" for name in ("out.csv", "out.json")]
        lines += [f"study report -o {folder}/out.html"]
        return [*_tenfold(Path(folder), 40_000, lines), *_tenfold(Path(folder), 10**6, lines[:1])]


def _tenfold(folder: Path, count: int, lines: list[str]) -> list[Result]:
    files = folder / "short.jsonl", folder / "long.jsonl"
    long_traces.write(files[0], count)
    long_traces.write(files[1], 10 * count)
    results = []
    for line in lines:
        name = f"{line.replace(f'{folder}/', '')}, from {count:,}"
        figures = zip(*(long_traces.timed(*line.split(), file) for file in files), strict=True)
        for unit, (short, long) in zip(("s", "MiB"), figures, strict=True):
            results.append(Result(name, short, long, unit, "<= 10 x", long <= 10 * short))
    return results

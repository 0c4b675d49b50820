"""The trace commands, on 40,000 commands and on a million."""

import tempfile
from pathlib import Path

from tools.bench import long_traces
from tools.bench.result import Result

_SUMMARY_S, _SUMMARY_MIB, _ALL_S = 8, 62, 5


def run() -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        short, long, page = (Path(folder, name) for name in ("a.jsonl", "b.jsonl", "b.html"))
        long_traces.write(short, 40_000)
        long_traces.write(long, 1_000_000)
        summary_s, results = _best_s("trace", "summary", short), []
        for verb in ("reprice", "check"):
            name = f"trace {verb} --all, beside summary"
            seconds = _best_s("trace", verb, "--all", short)
            results.append(Result(name, summary_s, seconds, "s", f"<= {_ALL_S}", seconds <= _ALL_S))
        for name, runs, most_s, most_mib, arguments in (
            ("summary of a million", 3, _SUMMARY_S, _SUMMARY_MIB, ["trace", "summary"]),
            ("HTML report on them", 1, 30, 300, ["study", "report", "-o", str(page)]),
        ):
            seconds, mib = min(long_traces.timed(*arguments, long) for _ in range(runs))
            results.append(Result(name, None, seconds, "s", f"<= {most_s}", seconds <= most_s))
            results.append(
                Result("its memory", None, mib, "MiB", f"<= {most_mib}", mib <= most_mib)
            )
        page_mib = page.stat().st_size / 2**20
    return [*results, Result("the report's page", None, page_mib, "MiB", "< 5", page_mib < 5)]


def _best_s(*arguments: str | Path) -> float:
    return min(long_traces.timed(*arguments)[0] for _ in range(3))

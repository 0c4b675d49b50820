"""What a study adds to each cell, with a VM and without; four jobs beside one; and reports."""

import tempfile
import time
from pathlib import Path
from statistics import median

from swtpm_timing.scenarios import runner
from swtpm_timing.studies import definition, execution, store
from swtpm_timing.virt.lab import temporary_lab
from tools.bench import long_traces
from tools.bench.long_traces import CHIP
from tools.bench.result import Result

_NOTHING = f'format = 1\nprofiles = ["{CHIP}"]\n[scenarios.nothing]\ncommand = "true"\n'
_MANY = f"""
format = 1
repeats = 1
mode = "account"
profiles = ["{CHIP}"]
[scenarios.many]
vm = false
command = "tpm2_getrandom 8"
parameters.N = """
# Two repeats on five chips and on stock swtpm, of a workload that mostly waits.
_WAITING = """
format = 1
repeats = 2
profiles = [
    "infineon-slb9665", "infineon-slb9670", "infineon-slb9672", "nuvoton-npct75x", "stmicro-st33",
]
[scenarios.keys]
vm = false
command = "for _ in $(seq 15); do tpm2 createprimary -Q -G ecc -c key.ctx; done"
"""


def run() -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        results = [_added(Path(scratch, "bare"), "vm = false", 0.3), *_jobs(Path(scratch))]
        results += _reports(Path(scratch))
        return [*results, _added(Path(scratch, "vms"), "vm = true", 10)]


def _reports(folder: Path) -> list[Result]:
    seconds = {}
    for count in (50, 150):
        (path := folder / f"many-{count}.toml").write_text(_MANY + str(list(range(count))))
        long_traces.timed("study", "run", path, "--jobs", "2")
        for kind in ("json", "html"):
            line = ("study", "report", path.with_suffix(".results"), "-o", folder / f"out.{kind}")
            seconds[count, kind] = long_traces.timed(*line)[0]
    results = []
    for kind, most_s in (("json", 2), ("html", 10)):
        few, many = seconds[50, kind], seconds[150, kind]
        results += [
            Result(f"50 workloads as {kind}", None, few, "s", f"<= {most_s}", few <= most_s),
            Result("150, beside 50", few, many, "s", "<= 3 x", many <= 3 * few),
        ]
    return results


def _added(folder: Path, key: str, most_s: float) -> Result:
    folder.with_suffix(".toml").write_text(_NOTHING + key)
    study = definition.load(folder.with_suffix(".toml"))
    plan = next(iter(study.plans.values()))
    if plan.in_vm:
        with temporary_lab() as lab:
            runner.prepare(lab, plan.scenario, plan.tpm_version)
    marks = [time.monotonic()]
    with store.opened(folder, study.manifest) as results:
        execution.run(study, results, lambda _done: marks.append(time.monotonic()))
    added_s: dict[str | None, list[float]] = {None: [], CHIP: []}
    for run, start, end in zip(results.results().finished, marks[:-1], marks[1:], strict=True):
        own_s = sum(phase.elapsed_ms for phase in run.result.phases) / 1000
        added_s[run.cell.profile].append(end - start - own_s)
    stock, timed = median(added_s[None]), median(added_s[CHIP])
    name = f"a cell with {key}, beyond its workload"
    return Result(name, stock, timed, "s", f"<= {most_s}", max(stock, timed) <= most_s)


def _jobs(folder: Path) -> list[Result]:
    (folder / "waiting.toml").write_text(_WAITING)
    seconds, charges = [], []
    for jobs in "14":
        line = ("study", "run", folder / "waiting.toml", "--jobs", jobs, "-o", folder / jobs)
        seconds.append(long_traces.timed(*line)[0])
        charges.append([run.tpm.charged_ms for run in store.load(folder / jobs).finished])
    one, four = seconds
    differing = sum(a != b for a, b in zip(*charges, strict=True))
    return [
        Result("12 cells with --jobs 4, beside 1", one, four, "s", "<= 1/3", four <= one / 3),
        Result("cells whose charges differ", None, differing, "of 12", "0", not differing),
    ]

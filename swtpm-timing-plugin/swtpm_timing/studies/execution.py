"""Runs a study's cells on this machine, one after another in one temporary lab."""

import platform
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from swtpm_timing import traces
from swtpm_timing._support import processes, requirements
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator
from swtpm_timing.scenarios import runner
from swtpm_timing.studies import store
from swtpm_timing.studies.definition import Study
from swtpm_timing.studies.results import Cell, Outcome, Workload
from swtpm_timing.studies.store import Store
from swtpm_timing.virt.lab import Lab, temporary_lab

_PRESSURE = Path("/proc/pressure/cpu")


class Schedule:
    """The cells that have yet to run, and progress reports on those that did."""

    def __init__(self, study: Study, results: Store, progress: Progress) -> None:
        cells = study.manifest.cells
        self.waiting = [cell for cell in cells if not results.has(cell)]
        self._results, self._progress = results, progress
        self._total, self._done = len(cells), len(cells) - len(self.waiting)
        self._ended: list[float] = []
        if self._done:
            progress(f"{self._done} of {self._total} cells are finished in {results.folder}")

    def report_on(self, cell: Cell, where: str = "") -> None:
        """Report on a cell that has ended, well or not."""
        self._done += 1
        self._ended.append(time.monotonic())
        title = f"[{self._done}/{self._total}] {cell}{where}"
        if self._results.has(cell):
            # Counted from the end of the first cell, which may have had to build the guest.
            each_s = (self._ended[-1] - self._ended[0]) / max(len(self._ended) - 1, 1)
            left_min = each_s * (self._total - self._done) / 60
            self._progress(
                f"{title}: done" + (f", about {left_min:.0f} min left" if left_min >= 1 else "")
            )
            return
        self._progress(f"{title}: {self._results.failure_of(cell)}")
        self._progress(
            f"Its logs are in {self._results.place_of(cell, '.failed')}. To try it alone, add"
            f" --cell {cell.id[:8]}; for a shell in its place, add --shell too"
        )
        if cell.profile is None:
            self._give_up(cell.workload)

    def _give_up(self, workload: Workload) -> None:
        rest = [cell for cell in self.waiting if cell.workload != workload]
        if dropped := len(self.waiting) - len(rest):
            self._progress(f"It fails on stock swtpm, so its other {dropped} cells are left out")
        self._total -= dropped
        self.waiting[:] = rest


def run(study: Study, results: Store, progress: Progress) -> None:
    """Run what is not finished. A cell that fails is recorded as such, and the others go on."""
    schedule = Schedule(study, results, progress)
    if not schedule.waiting:
        return
    with lab_for(study, schedule.waiting) as lab:
        while schedule.waiting:
            cell = schedule.waiting.pop(0)
            run_cell(lab, study, cell, results, progress)
            schedule.report_on(cell)


def run_one(study: Study, cell: Cell, results: Store, progress: Progress) -> None:
    with lab_for(study, [cell]) as lab:
        run_cell(lab, study, cell, results, progress)


def shell(study: Study, cell: Cell, progress: Progress) -> int:
    with lab_for(study, [cell]) as lab:
        return runner.shell(lab, study.plans[cell.id], progress)


def lab_for(study: Study, cells: Sequence[Cell]) -> AbstractContextManager[Lab | None]:
    if not any(study.plans[cell.id].in_vm for cell in cells):
        return nullcontext()
    requirements.require(requirements.GUESTS)
    return temporary_lab()


def run_cell(
    lab: Lab | None, study: Study, cell: Cell, results: Store, progress: Progress, jobs: int = 1
) -> None:
    plan = study.plans[cell.id]
    with results.filling(cell) as folder:
        cpu_wait = _cpu_wait_from_now()
        try:
            if lab and plan.in_vm:
                runner.prepare(
                    lab, plan.scenario, plan.tpm_version, progress, plan.persona_of, study.timeout_s
                )
                cpu_wait = _cpu_wait_from_now()
                result = runner.execute(lab, plan, timeout_s=study.timeout_s, keep=folder)
            else:
                result = runner.execute_without_vm(plan, study.timeout_s, folder)
        except Error as error:
            (folder / store.ERROR).write_text(str(error), "utf-8")
            return
        versions = dict(_stack_versions(plan.in_vm))
        for trace in folder.glob("*.trace.jsonl"):
            versions |= traces.read(trace).header["versions"]
        outcome = Outcome(
            cell=cell,
            host=platform.node(),
            finished_at=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=versions,
            result=result,
            jobs=jobs,
            cpu_wait_percent=cpu_wait(),
        )
        store.write(folder / store.OUTCOME, outcome)


def _cpu_wait_from_now() -> Callable[[], float | None]:
    """Return a function for the percentage of the time since, in which a task waited for a CPU."""

    def waited_s() -> float:
        return int(_PRESSURE.read_text().split()[4].removeprefix("total=")) / 1e6

    try:
        start, before_s = time.monotonic(), waited_s()
    except OSError:  # The kernel does not keep count.
        return lambda: None
    return lambda: round(100 * (waited_s() - before_s) / (time.monotonic() - start), 1)


@cache
def _stack_versions(in_vm: bool) -> dict[str, str]:
    versions = {"swtpm-timing": version("swtpm-timing"), "host kernel": platform.release()}
    of_vms = {"QEMU": accelerator.QEMU, "libvirt": "virsh"} if in_vm else {}
    for name, program in {"swtpm": "swtpm", **of_vms}.items():
        words = processes.output([program, "--version"]).split()
        versions[name] = next(word for word in words if word[0].isdigit()).rstrip(",")
    return versions

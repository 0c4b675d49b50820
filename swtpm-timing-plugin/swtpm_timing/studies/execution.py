"""Decides which of a study's cells must run, and runs them: here, in jobs, or on other hosts."""

import math
import multiprocessing
import platform
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from swtpm_timing import traces
from swtpm_timing._support import lifetime, paths, processes, system
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, machines
from swtpm_timing.guests.cache import contents, file_digest
from swtpm_timing.scenarios import runner
from swtpm_timing.studies import hosts, store
from swtpm_timing.studies.definition import Study
from swtpm_timing.studies.results import Cell, Outcome, digest_of
from swtpm_timing.studies.store import Store
from swtpm_timing.virt.lab import Lab, temporary_lab

_PRESSURE = Path("/proc/pressure/cpu")


class Worker(Protocol):
    name: str  # empty on this machine

    def run(self, cell: Cell) -> None:
        """Store a cell's result or its failure. An `Error` means that the worker itself failed."""

    def fingerprints(self, cells: Sequence[Cell]) -> list[str | None]:
        """Return the fingerprints that these cells would get if it ran them now."""


def run(
    study: Study,
    results: Store,
    progress: Progress,
    *,
    again: bool = False,
    jobs: int = 1,
    inventory: hosts.Inventory | None = None,
) -> None:
    """Run each cell that cannot be reused. One that fails is recorded, and the others go on."""
    cells = study.manifest.cells
    with (
        hosts.of(inventory, study, results) if inventory else here(study, results, progress, jobs)
    ) as team:
        reused = set() if again else _unchanged(cells, results, team)
        waiting = [cell for cell in cells if cell not in reused]
        for cell in waiting:
            results.outdate(cell)
        if reused:
            progress(f"{len(reused)} of {len(cells)} cells are finished in {results.folder}")
        _Queue(waiting, len(reused), results, progress).dispatch(team)


def _unchanged(cells: Sequence[Cell], results: Store, team: Sequence[Worker]) -> set[Cell]:
    """Return the finished cells that some worker would run on the very same software."""
    stored = {cell: found for cell in cells if (found := results.fingerprint_of(cell))}
    unchanged: set[Cell] = set()
    for worker in team:
        # The repeats of a workload on a profile share one fingerprint.
        if asked := {_series(cell): cell for cell in stored if cell not in unchanged}:
            current = worker.fingerprints(list(asked.values()))
            unchanged |= {cell for cell in stored if stored[cell] in current}
    return unchanged


class _Queue:
    def __init__(self, waiting: list[Cell], done: int, results: Store, progress: Progress) -> None:
        self._waiting, self._results, self._progress = waiting, results, progress
        self._done, self._total = done, done + len(waiting)
        self._ended: list[float] = []

    def dispatch(self, team: Sequence[Worker]) -> None:
        """Give each idle worker the next cell. A lost host's cell goes to another."""
        # Alone, a worker runs in the main thread, where signals can interrupt it.
        start = ThreadPoolExecutor(len(team)).submit if team[1:] else _call_now
        idle, waiting = list(team), self._waiting
        running: dict[Future[None], tuple[Worker, Cell, float]] = {}
        took_s: dict[object, float] = {}
        while running or (idle and waiting):
            while idle and waiting:
                cell = waiting[0]
                if team[1:]:  # The longest of a repeat goes first, so that all end together.
                    cell = min(waiting, key=lambda c: (c.repeat, -took_s.get(_series(c), math.inf)))
                waiting.remove(cell)
                worker, began = idle.pop(0), time.monotonic()
                running[start(worker.run, cell)] = worker, cell, began
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, cell, began = running.pop(future)
                try:
                    future.result()
                except hosts.HostError as error:
                    self._progress(
                        f"Lost the host {worker.name}; its cell goes to another:\n{error}"
                    )
                    waiting.insert(0, cell)
                else:
                    idle.append(worker)
                    took_s[_series(cell)] = time.monotonic() - began
                    self._report_on(cell, worker)
        if waiting:
            raise Error(f"every host is lost; run this again for the {len(waiting)} cells left")

    def _report_on(self, cell: Cell, worker: Worker) -> None:
        self._done += 1
        self._ended.append(time.monotonic())
        title = f"[{self._done}/{self._total}] {cell}" + (worker.name and f", at {worker.name}")
        if not (failure := self._results.failure_of(cell)):
            # Counted from the end of the first cell, which may have had to build the guest.
            each_s = (self._ended[-1] - self._ended[0]) / max(len(self._ended) - 1, 1)
            left_min = each_s * (self._total - self._done) / 60
            left = f", about {left_min:.0f} min left" if left_min >= 1 else ""
            self._progress(f"{title}: done{left}")
            return
        self._progress(f"{title}: {failure}")
        self._progress(
            f"Its logs are in {self._results.place_of(cell, '.failed')}. To try it alone, add"
            f" --cell {cell.id[:8]}; for a shell in its place, add --shell too"
        )
        rest = [one for one in self._waiting if one.workload != cell.workload]
        if cell.profile is None and (dropped := len(self._waiting) - len(rest)):
            self._progress(f"It fails on stock swtpm, so its other {dropped} cells are left out")
            self._total -= dropped
            self._waiting[:] = rest


def _call_now(function: Callable[[Cell], None], cell: Cell) -> Future[None]:
    future: Future[None] = Future()
    try:
        function(cell)
        future.set_result(None)
    except Error as error:
        future.set_exception(error)
    return future


def _series(cell: Cell) -> object:
    return cell.workload, cell.profile


class ThisProcess(ExitStack):
    """An `execution.Worker`. Its lab starts with the first cell that needs one."""

    name = ""

    def __init__(
        self, study: Study, results: store.Store, progress: Progress, jobs: int = 1
    ) -> None:
        super().__init__()
        self._study, self._results, self._progress, self._jobs = study, results, progress, jobs

    def run(self, cell: Cell) -> None:
        plan, timeout_s = self._study.plans[cell.id], self._study.timeout_s
        lab = self._lab if plan.in_vm else None
        with self._results.filling(cell) as folder:
            try:
                fingerprint = _fingerprint(plan, self._guests(lab, plan)) if lab else None
                cpu_wait = _cpu_wait_from_now()
                if lab:
                    result = runner.execute(lab, plan, timeout_s=timeout_s, keep=folder)
                else:
                    result = runner.execute_without_vm(plan, timeout_s, folder)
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
                jobs=self._jobs,
                cpu_wait_percent=cpu_wait(),
                fingerprint=fingerprint,
            )
            store.write(folder / store.OUTCOME, outcome)

    def fingerprints(self, cells: Sequence[Cell]) -> list[str | None]:
        found = []
        for plan in (self._study.plans[cell.id] for cell in cells):
            lab = self._lab
            with suppress(Error):  # The cell will run again, and report this.
                found.append(_fingerprint(plan, self._guests(lab, plan)))
        return found

    def shell(self, cell: Cell) -> int:
        plan = self._study.plans[cell.id]
        return runner.shell(self._lab if plan.in_vm else None, plan, self._progress)

    @cached_property
    def _lab(self) -> Lab:
        system.require(system.GUESTS)
        return self.enter_context(temporary_lab())

    def _guests(self, lab: Lab, plan: runner.Plan) -> dict[str, machines.Saved]:
        software, timeout_s = plan.scenario, self._study.timeout_s
        return runner.prepare(
            lab, software, plan.tpm_version, self._progress, plan.made_as, timeout_s
        )


class Job:
    """An `execution.Worker` that passes each call to a `ThisProcess` in a child process."""

    name = ""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def run(self, cell: Cell) -> None:
        self._call(ThisProcess.run, cell)

    def fingerprints(self, cells: Sequence[Cell]) -> list[str | None]:
        return list(self._call(ThisProcess.fingerprints, cells))

    def _call(self, method: Callable[..., object], argument: object) -> Any:
        try:
            self._pipe.send((method, argument))
            answer, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            failure = "one of the jobs has died; run this again for the cells that are left"
        if failure:
            raise Error(failure)
        return answer


@contextmanager
def here(
    study: Study, results: store.Store, progress: Progress, jobs: int
) -> Iterator[Sequence[ThisProcess | Job]]:
    jobs = min(jobs, len(study.manifest.cells))
    with ThisProcess(study, results, progress, jobs) as worker, ExitStack() as children:
        forking, team = multiprocessing.get_context("fork"), []
        for _ in range(jobs if jobs > 1 else 0):
            ours, theirs = forking.Pipe()
            child = forking.Process(target=_serve, args=(theirs, worker))
            child.start()
            children.callback(child.join)
            children.callback(child.terminate)
            theirs.close()
            team.append(Job(ours))
        yield team or [worker]


def _serve(pipe: Connection, worker: ThisProcess) -> None:
    """Answer calls until SIGTERM, which runs every clean-up. The parent handles Ctrl-C."""
    lifetime.end_with_parent()
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with worker:
        while True:
            method, argument = pipe.recv()
            try:
                pipe.send((method(worker, argument), None))
            except (Error, OSError) as error:
                pipe.send((None, str(error)))


def _fingerprint(plan: runner.Plan, guests: Mapping[str, machines.Saved]) -> str | None:
    """Return a digest of what a cell runs on, beyond what its id covers.

    The name of a saved guest's folder is a digest of its firmware, its accelerator, and the
    versions of QEMU and libvirt.
    """
    if not plan.scenario.is_self_contained:
        return None
    saved = [(one.folder.name, one.hardware.image.digest) for one in guests.values()]
    lineage = plan.profile.lineage if plan.profile else ()
    return digest_of(saved, [file_digest(one.path) for one in lineage if one.path], _installed())


@cache
def _installed() -> str:
    """Digest this package, QEMU, swtpm and its libraries. A patch may keep their versions."""
    libraries = re.findall(r"=> (/\S+)", processes.output(["ldd", system.swtpm()]))
    programs = [system.swtpm(), system.system_tool(accelerator.QEMU), *libraries]
    return digest_of(contents(paths.PACKAGE), [file_digest(Path(one)) for one in programs])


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

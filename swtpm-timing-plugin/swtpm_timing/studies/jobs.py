"""Runs several of a study's cells at once, each job in a process and a lab of its own."""

import math
import multiprocessing
import signal
import sys
import time
from collections import defaultdict
from multiprocessing.connection import Connection, wait
from typing import cast

from swtpm_timing._support import lifetime
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error
from swtpm_timing.studies import execution
from swtpm_timing.studies.definition import Study
from swtpm_timing.studies.results import Cell
from swtpm_timing.studies.store import Store


def run(study: Study, results: Store, jobs: int, progress: Progress) -> None:
    schedule = execution.Schedule(study, results, progress)
    jobs = min(jobs, len(schedule.waiting))
    forking = multiprocessing.get_context("fork")
    workers, idle = [], []
    running: dict[Connection, tuple[Cell, float]] = {}
    # Within a repeat the longest goes first, so that no job is left working alone at the end.
    took_s: defaultdict[object, float] = defaultdict(lambda: math.inf)
    try:
        for _ in range(jobs):
            ours, theirs = forking.Pipe()
            arguments = theirs, study, schedule.waiting, results, jobs, progress
            workers.append(forking.Process(target=_work, args=arguments))
            workers[-1].start()
            theirs.close()
            idle.append(ours)
        while running or schedule.waiting:
            while idle and schedule.waiting:
                cell = min(schedule.waiting, key=lambda one: (one.repeat, -took_s[_series(one)]))
                schedule.waiting.remove(cell)
                idle[-1].send(cell.id)
                running[idle.pop()] = cell, time.monotonic()
            for pipe in cast(list[Connection], wait(list(running))):
                if failure := pipe.recv():
                    raise Error(failure)
                idle.append(pipe)
                cell, start = running.pop(pipe)
                took_s[_series(cell)] = time.monotonic() - start
                schedule.report_on(cell)
    except (EOFError, ConnectionError):
        raise Error(
            "one of the jobs has died; run this again for the cells that are left"
        ) from None
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()


def _series(cell: Cell) -> object:
    return cell.workload, cell.profile


def _work(
    pipe: Connection, study: Study, cells: list[Cell], results: Store, jobs: int, progress: Progress
) -> None:
    """Run cells until SIGTERM, which leaves through every `finally`. Ctrl-C is the parent's."""
    lifetime.end_with_parent()
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with execution.lab_for(study, cells) as lab:
            while True:
                execution.run_cell(lab, study, study.cell(pipe.recv()), results, progress, jobs)
                pipe.send(None)
    except (Error, OSError) as error:
        pipe.send(str(error))
        signal.pause()

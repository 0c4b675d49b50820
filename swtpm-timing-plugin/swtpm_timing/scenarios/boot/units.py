"""Which of systemd's units waited for a command, and whether the boot waited for that unit."""

from collections.abc import Sequence
from dataclasses import dataclass

from swtpm_timing import traces
from swtpm_timing.scenarios.boot.boot_log import BootLog, Job

_EITHER = " or "


@dataclass(frozen=True)
class Unit:
    """Some commands of a phase. If the guest cannot tell whose, `name` and `critical` are None.

    Where several units may have sent them, `name` is "a.service or b.service".
    """

    name: str | None
    critical: bool | None
    tpm: traces.Summary

    def may_be(self, unit: str) -> bool:
        return unit in (self.name or "").split(_EITHER)


def critical_jobs(log: BootLog, ready_s: float, target: str | None) -> set[Job]:
    """Follow the boot back from its end: each job waited for the last to end of those before it.

    "Before" is by After= in user space. The initrd's ordering is gone, so there it is by time.
    """
    user_space_s = log.user_space_s or 0.0
    late = [job for job in log.jobs if job.end_s >= user_space_s]
    early = [job for job in log.jobs if job.end_s < user_space_s]
    path = set()
    for jobs in (late, early):
        at_s, unit = (ready_s, target or "") if jobs is late else (user_space_s, "")
        while before := [
            job
            for job in jobs
            if job.end_s <= at_s and job not in path
            if jobs is early or unit not in log.after or job.unit in log.after[unit]
        ]:
            last = max(before, key=lambda job: job.end_s)
            path.add(last)
            at_s, unit = last.start_s, last.unit
    return path


def attribute(
    records: Sequence[traces.Record], zero: float, log: BootLog, critical: set[Job]
) -> list[Unit]:
    """A command goes to the running jobs that use the TPM, or else to the only one that runs."""
    services = [job for job in log.jobs if job.unit.endswith(".service")]
    groups: dict[tuple[str | None, bool | None], list[traces.Record]] = {}
    for record in records:
        running = [job for job in services if job.start_s < record.time - zero < job.end_s]
        users = [job for job in running if job.unit in log.tpm_users]
        waiting = users or (running if len(running) == 1 else [])
        name = _EITHER.join(sorted({job.unit for job in waiting})) or None
        # The TPM does one thing at a time, so the others' commands hold a critical unit up too.
        is_critical = not critical.isdisjoint(waiting) if waiting else None
        groups.setdefault((name, is_critical), []).append(record)
    return [Unit(*key, traces.summarize(own)) for key, own in groups.items()]

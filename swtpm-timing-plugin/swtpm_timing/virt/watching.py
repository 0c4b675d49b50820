"""Follows the commands of running VMs, from the ring that each one's plugin keeps."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import libvirt

from swtpm_timing import traces
from swtpm_timing.virt import status


@dataclass(frozen=True)
class SeenCommand:
    """A command, and how many before it went by too quickly to be read."""

    vm: str
    record: traces.Record
    missed: int


class Watcher:
    def __init__(self) -> None:
        self._latest: dict[str, traces.Record] = {}

    def look(self, domains: Iterable[libvirt.virDomain]) -> list[SeenCommand]:
        """Return the commands that have ended since the last look, oldest first."""
        seen_commands = []
        for domain in domains:
            with contextlib.suppress(FileNotFoundError):  # It is not timed, or has just stopped.
                for record in traces.recent(status.files_of(domain).recent):
                    latest = self._latest.get(domain.UUIDString())
                    # A VM that has started again counts from 1 again, but later.
                    if latest and record.seq <= latest.seq and record.time <= latest.time:
                        continue
                    missed = max(record.seq - latest.seq - 1, 0) if latest else 0
                    seen_commands.append(SeenCommand(domain.name(), record, missed))
                    self._latest[domain.UUIDString()] = record
        return sorted(seen_commands, key=lambda seen: seen.record.time)

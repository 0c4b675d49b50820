"""When the TPM was busy with which command, in a size that does not grow with the trace."""

from collections.abc import Iterable

from swtpm_timing.scenarios.results import Phase
from swtpm_timing.traces import Record

_STEPS = 1000


class Timeline:
    """Bars by lane, as [start, end] in seconds. Those closer than a step become one."""

    def __init__(self, phases: list[Phase]) -> None:
        self._origin = phases[0].time if phases else 0.0
        self.phases = [
            (phase.name, phase.time - self._origin, phase.elapsed_ms / 1000) for phase in phases
        ]
        self.length_s = max((start + length for _, start, length in self.phases), default=0.0)
        self.step_s = self.length_s / _STEPS
        self.lanes: dict[tuple[str, str], list[list[float]]] = {}  # by guest and command

    def add(self, guest: str, records: Iterable[Record]) -> None:
        origin, step_s, length_s, lanes = self._origin, self.step_s, self.length_s, self.lanes
        for record in records:
            start = record.time - origin
            if not 0 <= start <= length_s:  # the host's clock was set during the run
                start = min(max(start, 0.0), length_s)
            end = start + record.delivered_ms / 1000
            bars = lanes.setdefault((guest, record.command), [])
            if not bars or start > bars[-1][1] + step_s:
                bars.append([start, end])
            elif end > bars[-1][1]:
                bars[-1][1] = end

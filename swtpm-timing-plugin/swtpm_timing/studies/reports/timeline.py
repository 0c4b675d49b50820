"""When the TPM was busy with which command, in a size that does not grow with the trace."""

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

    def add(self, guest: str, record: Record) -> None:
        # The host's clock can be set during a run.
        start = min(max(record.time - self._origin, 0.0), self.length_s)
        end = start + record.delivered_ms / 1000
        bars = self.lanes.setdefault((guest, record.command), [])
        if bars and start <= bars[-1][1] + self.step_s:
            bars[-1][1] = max(bars[-1][1], end)
        else:
            bars.append([start, end])

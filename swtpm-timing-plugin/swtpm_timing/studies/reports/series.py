"""The repeats of one workload under one profile, as means with confidence intervals."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from swtpm_timing.scenarios.results import Phase
from swtpm_timing.studies.results import Finished
from swtpm_timing.traces import Record, add_up

CONFIDENCE = 0.95


_STEPS = 1000


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its confidence interval (Student's t). One repeat has none."""

    mean: float
    margin: float | None

    @property
    def is_significant(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        if len(samples) < 2:
            return cls(_mean(samples), None)
        from scipy.special import stdtrit  # slow to import

        t = float(stdtrit(len(samples) - 1, (1 + CONFIDENCE) / 2))
        return cls(_mean(samples), round(t * stdev(samples) / math.sqrt(len(samples)), 6))


@dataclass(frozen=True)
class CommandRow:
    """Means for one run. `max_ms` is the slowest call of any repeat, `basis` the weakest."""

    command: str
    count: float
    charged_ms: float
    max_ms: float
    charged_mj: float | None
    basis: str
    charged_low_ms: float
    charged_high_ms: float


@dataclass(frozen=True)
class UnitRow:
    """Means for one run, of what a boot's phase spent for IMA or for one of systemd's units."""

    name: str | None
    count: float
    charged_ms: float


@dataclass(frozen=True)
class PhaseRow:
    name: str
    kind: str
    count: float | None
    charged_ms: float | None
    other_ms: float | None
    elapsed_ms: float
    charged_low_ms: float | None
    charged_high_ms: float | None
    critical_ms: float | None
    units: list[UnitRow]
    expected_ms: float | None
    operations: float | None


@dataclass(frozen=True)
class Tpm:
    """What the traces show of the trusted phases. `late` counts the replies of all repeats."""

    count: float
    charged_ms: Estimate
    charged_mj: float | None
    basis_ms: dict[str, float]
    other_ms: float
    late: int
    commands: list[CommandRow]
    charged_low_ms: float
    charged_high_ms: float
    expected_ms: float


@dataclass(frozen=True)
class Series:
    """Stock swtpm has no `profile` and no `tpm`. `overhead_ms` is the time above stock's.

    It is None unless the repeats can tell it from noise.
    """

    profile: str | None
    repeats: int
    elapsed_ms: Estimate
    overhead_ms: Estimate | None
    tpm: Tpm | None
    phases: list[PhaseRow]
    metrics: dict[str, Estimate | str]


def summarize(runs: Sequence[Finished], stock: Sequence[Finished]) -> Series:
    profile = runs[0].cell.profile
    stock_ms = {run.cell.repeat: _elapsed_ms(run) for run in stock if profile}
    beyond = [
        _elapsed_ms(run) - stock_ms[run.cell.repeat] for run in runs if run.cell.repeat in stock_ms
    ]
    overhead = Estimate.of(beyond) if beyond else None
    return Series(
        profile=profile,
        repeats=len(runs),
        elapsed_ms=Estimate.of([_elapsed_ms(run) for run in runs]),
        overhead_ms=overhead if overhead and overhead.is_significant else None,
        tpm=_tpm(runs) if profile else None,
        phases=_phases(runs),
        metrics=_metrics(runs),
    )


def _mean(samples: Sequence[float]) -> float:
    return round(fmean(samples), 6)


def _trusted(run: Finished) -> list[Phase]:
    return [phase for phase in run.result.phases if phase.kind == "trusted"]


def _elapsed_ms(run: Finished) -> float:
    return sum(_phase_ms(run, phase) for phase in _trusted(run))


def _phase_ms(run: Finished, phase: Phase) -> float:
    """In account mode nothing waited, so add what a wait would have added."""
    if phase.tpm and run.cell.options.mode == "account":
        return phase.elapsed_ms + max(0.0, phase.tpm.charged_ms - phase.tpm.delivered_ms)
    return phase.elapsed_ms


def _tpm(runs: Sequence[Finished]) -> Tpm:
    total = add_up(run.tpm for run in runs)

    def each(amount: float) -> float:
        return round(amount / len(runs), 6)

    return Tpm(
        count=each(total.count),
        charged_ms=Estimate.of([run.tpm.charged_ms for run in runs]),
        charged_mj=total.charged_mj and each(total.charged_mj),
        basis_ms={basis: each(ms) for basis, ms in total.basis_ms.items()},
        other_ms=each(sum(phase.other_ms or 0.0 for run in runs for phase in _trusted(run))),
        late=total.late,
        expected_ms=each(total.expected_ms),
        charged_low_ms=each(total.charged_low_ms),
        charged_high_ms=each(total.charged_high_ms),
        commands=[
            CommandRow(
                *(row.command, each(row.count), each(row.charged_ms), row.max_ms),
                *(row.charged_mj and each(row.charged_mj), row.basis),
                *(each(row.charged_low_ms), each(row.charged_high_ms)),
            )
            for row in total.commands
        ],
    )


def _phases(runs: Sequence[Finished]) -> list[PhaseRow]:
    by_name: dict[str, list[tuple[Finished, Phase]]] = {}
    for run in runs:
        for phase in run.result.phases:
            by_name.setdefault(phase.name, []).append((run, phase))
    rows = []
    for name, seen in by_name.items():
        traced = [(phase.tpm, phase.other_ms or 0.0) for _, phase in seen if phase.tpm]
        critical = [phase.critical_ms for _, phase in seen if phase.critical_ms is not None]
        rows.append(
            PhaseRow(
                name=name,
                kind=seen[0][1].kind,
                count=_mean([tpm.count for tpm, _ in traced]) if traced else None,
                charged_ms=_mean([tpm.charged_ms for tpm, _ in traced]) if traced else None,
                other_ms=_mean([other_ms for _, other_ms in traced]) if traced else None,
                elapsed_ms=_mean([_phase_ms(run, phase) for run, phase in seen]),
                charged_low_ms=_mean([tpm.charged_low_ms for tpm, _ in traced]) if traced else None,
                charged_high_ms=_mean([t.charged_high_ms for t, _ in traced]) if traced else None,
                critical_ms=_mean(critical) if critical else None,
                expected_ms=_mean([tpm.expected_ms for tpm, _ in traced]) if traced else None,
                operations=_mean([phase.operations or 0 for _, phase in seen]) or None,
                units=_units([phase for _, phase in seen]),
            )
        )
    return rows


def _units(repeats: Sequence[Phase]) -> list[UnitRow]:
    units = [unit for phase in repeats for unit in phase.units]
    rows = []
    for name in dict.fromkeys(unit.name for unit in units):
        own = add_up(unit.tpm for unit in units if unit.name == name)
        sums = own.count, own.charged_ms
        rows.append(UnitRow(name, *(round(total / len(repeats), 6) for total in sums)))
    return rows


def _metrics(runs: Sequence[Finished]) -> dict[str, Estimate | str]:
    metrics: dict[str, Estimate | str] = {}
    for name in {name: None for run in runs for name in run.result.metrics}:
        values = [run.result.metrics[name] for run in runs if name in run.result.metrics]
        numbers = [value for value in values if not isinstance(value, str)]
        is_text = len(numbers) < len(values)
        metrics[name] = (
            ", ".join(dict.fromkeys(map(str, values))) if is_text else Estimate.of(numbers)
        )
    return metrics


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

    def adding(self, guest: str, records: Iterable[Record]) -> Iterator[Record]:
        """Add each record in turn, and yield it."""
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
            yield record

"""Adds a trace up, command by command."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from swtpm_timing.pricing import BASES
from swtpm_timing.traces.reader import Record


@dataclass
class CommandSummary:
    """All runs of one command. `basis` is the weakest that any of them had."""

    command: str
    count: int = 0
    failed: int = 0
    charged_ms: float = 0.0
    mean_ms: float = 0.0
    max_ms: float = 0.0
    delivered_ms: float = 0.0
    charged_mj: float | None = None
    basis: str = BASES[0]


@dataclass
class Summary:
    """Totals, and the commands from the dearest down. `basis_ms` splits the charged time."""

    commands: list[CommandSummary] = field(default_factory=list)
    count: int = 0
    charged_ms: float = 0.0
    delivered_ms: float = 0.0
    charged_mj: float | None = None
    late: int = 0
    interrupted: int = 0
    faulted: int = 0
    stall_ms: float = 0.0
    changes: int = 0
    basis_ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(BASES, 0.0))


def summarize(records: Iterable[Record]) -> Summary:
    summary = Summary()
    rows: dict[str, CommandSummary] = {}
    for record in records:
        if record.command not in rows:
            rows[record.command] = CommandSummary(record.command)
        row = rows[record.command]
        _add(row, record)
        row.failed += record.rc != 0
        row.max_ms = max(row.max_ms, record.charged_ms)
        if record.basis != row.basis:
            row.basis = max(row.basis, record.basis, key=BASES.index)

        _add(summary, record)
        summary.late += record.late
        summary.interrupted += record.interrupted is not None
        summary.faulted += record.fault is not None
        summary.stall_ms += record.stall_ms
        summary.changes += record.changed is not None
        rest = "measured" if record.basis == "measured" else "derived"
        summary.basis_ms[rest] += record.charged_ms - record.assumed_ms
        summary.basis_ms["assumed"] += record.assumed_ms

    summary.commands = sorted(rows.values(), key=lambda row: (-row.charged_ms, row.command))
    _round(summary)
    for row in summary.commands:
        _round(row)
        row.mean_ms = round(row.charged_ms / row.count, 6)
    summary.basis_ms = {basis: round(ms, 6) for basis, ms in summary.basis_ms.items()}
    return summary


def _add(total: Summary | CommandSummary, record: Record) -> None:
    total.count += 1
    total.charged_ms += record.charged_ms
    total.delivered_ms += record.delivered_ms
    if record.charged_mj is not None:
        total.charged_mj = (total.charged_mj or 0.0) + record.charged_mj


def _round(total: Summary | CommandSummary) -> None:
    """Drop the dust of floating-point sums: a trace has six decimals."""
    total.charged_ms = round(total.charged_ms, 6)
    total.delivered_ms = round(total.delivered_ms, 6)
    if total.charged_mj is not None:
        total.charged_mj = round(total.charged_mj, 6)

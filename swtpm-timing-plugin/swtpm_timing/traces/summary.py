"""Adds a trace up, command by command."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from swtpm_timing.pricing import BASES
from swtpm_timing.traces import ranges
from swtpm_timing.traces.reader import Record

_RSA_KEY_MS = 1000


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
    charged_low_ms: float = 0.0
    charged_high_ms: float = 0.0

    def __post_init__(self) -> None:
        """Results that were stored without a range get one, from the little that a row says."""
        if self.charged_ms and not self.charged_high_ms:
            is_primary = self.command == "TPM2_CreatePrimary" and self.max_ms > _RSA_KEY_MS
            kind = "rsa-primary" if is_primary else ranges.kind_of(self.command, ())
            assumed_ms = self.charged_ms * (self.basis == "assumed")
            self.charged_low_ms, self.charged_high_ms = ranges.around(
                ranges.shipped()[kind], self.basis, self.charged_ms, assumed_ms, self.charged_ms
            )


@dataclass
class Summary:
    """Totals, and the commands, most expensive first. `basis_ms` splits the charged time.

    The real chip's mean time should lie from `charged_low_ms` to `charged_high_ms`, 9 times in 10.
    A chip's errors do not average out, so the commands' ranges are added up end to end.
    """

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
    charged_low_ms: float = 0.0
    charged_high_ms: float = 0.0

    def __post_init__(self) -> None:
        if not self.charged_high_ms:
            self.charged_low_ms = round(sum(row.charged_low_ms for row in self.commands), 6)
            self.charged_high_ms = round(sum(row.charged_high_ms for row in self.commands), 6)


def summarize(records: Iterable[Record]) -> Summary:
    summary = Summary()
    rows: dict[str, CommandSummary] = {}
    widths = ranges.shipped()
    for record in records:
        row = _add_to_row(rows, record, 1, record.rc != 0, record.charged_ms)
        low_ms, high_ms = ranges.around(
            widths[ranges.kind_of(record.command, record.ops)],
            record.basis,
            record.charged_ms,
            record.assumed_ms,
            record.charged_ms if record.mean_ms is None else record.mean_ms,
            record.inflated_ms,
        )
        row.charged_low_ms += low_ms
        row.charged_high_ms += high_ms
        summary.late += record.late
        summary.interrupted += record.interrupted is not None
        summary.faulted += record.fault is not None
        summary.stall_ms += record.stall_ms
        summary.changes += record.changed is not None
        rest = "measured" if record.basis == "measured" else "derived"
        summary.basis_ms[rest] += record.charged_ms - record.assumed_ms
        summary.basis_ms["assumed"] += record.assumed_ms
    return _totalled(summary, rows)


def add_up(summaries: Iterable[Summary], command: str | None = None) -> Summary:
    """Return the sum of several. With `command`, the rows and their totals are of it alone."""
    total = Summary()
    rows: dict[str, CommandSummary] = {}
    for summary in summaries:
        for row in summary.commands:
            if command in (None, row.command):
                _add_range(_add_to_row(rows, row, row.count, row.failed, row.max_ms), row)
        for name in ("late", "interrupted", "faulted", "stall_ms", "changes"):
            setattr(total, name, getattr(total, name) + getattr(summary, name))
        for basis, ms in summary.basis_ms.items():
            total.basis_ms[basis] += ms
    return _totalled(total, rows)


def _add_to_row(
    rows: dict[str, CommandSummary],
    part: Record | CommandSummary,
    count: int,
    failed: int,
    max_ms: float,
) -> CommandSummary:
    if part.command not in rows:
        rows[part.command] = CommandSummary(part.command)
    row = rows[part.command]
    _add(row, part, count)
    row.failed += failed
    row.max_ms = max(row.max_ms, max_ms)
    if part.basis != row.basis:
        row.basis = max(row.basis, part.basis, key=BASES.index)
    return row


def _totalled(summary: Summary, rows: dict[str, CommandSummary]) -> Summary:
    for row in rows.values():
        _round(row)
        row.mean_ms = round(row.charged_ms / row.count, 6)
        _add(summary, row, row.count)
        _add_range(summary, row)
    _round(summary)
    summary.commands = sorted(rows.values(), key=lambda row: (-row.charged_ms, row.command))
    summary.basis_ms = {basis: round(ms, 6) for basis, ms in summary.basis_ms.items()}
    return summary


def _add(total: Summary | CommandSummary, part: Record | CommandSummary, count: int) -> None:
    total.count += count
    total.charged_ms += part.charged_ms
    total.delivered_ms += part.delivered_ms
    if part.charged_mj is not None:
        total.charged_mj = (total.charged_mj or 0.0) + part.charged_mj


def _add_range(total: Summary | CommandSummary, part: CommandSummary) -> None:
    total.charged_low_ms += part.charged_low_ms
    total.charged_high_ms += part.charged_high_ms


def _round(total: Summary | CommandSummary) -> None:
    """Remove the error of floating-point sums: a trace has six decimals."""
    total.charged_ms = round(total.charged_ms, 6)
    total.charged_low_ms = round(total.charged_low_ms, 6)
    total.charged_high_ms = round(total.charged_high_ms, 6)
    total.delivered_ms = round(total.delivered_ms, 6)
    if total.charged_mj is not None:
        total.charged_mj = round(total.charged_mj, 6)

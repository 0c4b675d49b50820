"""Adds a trace up, command by command."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from swtpm_timing.pricing import BASES
from swtpm_timing.traces import ranges
from swtpm_timing.traces.reader import Record
from swtpm_timing.traces.tally import Group, Tally

_RSA_KEY_MS = 1000
_EVENTS = ("late", "interrupted", "faulted", "changes")
_COUNTS = ("count", "requests", "refused")
_TIMES = ("charged_ms", "expected_ms", "delivered_ms", "charged_low_ms", "charged_high_ms")


@dataclass
class CommandSummary:
    """All calls of one command. `mean_ms` is `charged_ms` for each, and `basis` their weakest."""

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
    expected_ms: float = 0.0
    requests: int = 0
    refused: int = 0
    refused_for: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Estimate the range of a row that was stored without one."""
        if self.charged_ms and not (self.charged_high_ms or self.requests):
            is_primary = self.command == "TPM2_CreatePrimary" and self.max_ms > _RSA_KEY_MS
            kind = "rsa-primary" if is_primary else ranges.kind_of(self.command, ())
            assumed_ms = self.charged_ms * (self.basis == "assumed")
            self.charged_low_ms, self.charged_high_ms = ranges.around(
                ranges.shipped()[kind], self.basis, self.charged_ms, assumed_ms, self.charged_ms
            )


@dataclass
class Summary:
    """Totals, and the commands, most expensive first. `basis_ms` splits the charged time.

    `expected_ms` is the mean charge: what the same work costs with no draw. Its range is from
    `charged_low_ms` to `charged_high_ms`. A chip's errors do not average out, so the commands'
    ranges are added end to end. Without `has_means`, the means were not recorded and could not be
    worked out, and `expected_ms` is only the charge.

    In `requests`, a command that the TPM asked to have sent again counts once.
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
    expected_ms: float = 0.0
    requests: int = 0
    refused: int = 0  # by the persona
    has_means: bool = True

    def __post_init__(self) -> None:
        """Give a summary that an older release stored the nearest figures that it has."""
        if not self.charged_high_ms:
            self.charged_low_ms = round(sum(row.charged_low_ms for row in self.commands), 6)
            self.charged_high_ms = round(sum(row.charged_high_ms for row in self.commands), 6)
        if self.count and not any(row.requests for row in self.commands):
            self.has_means = False
            self.expected_ms, self.requests = self.charged_ms, self.count
            for row in self.commands:
                row.expected_ms, row.requests = row.charged_ms, row.count


def summarize(records: Iterable[Record]) -> Summary:
    tally = Tally()
    tally.add(records)
    return summary_of(tally)


def summary_of(tally: Tally) -> Summary:
    total = Summary(stall_ms=tally.stall_ms)
    for name in _EVENTS:
        setattr(total, name, tally.events[name])
    for group in tally.groups:
        known = "measured" if group.basis == "measured" else "derived"
        total.basis_ms[known] += group.charged_ms - group.assumed_ms
        total.basis_ms["assumed"] += group.assumed_ms
    return _with_rows(total, map(_row_of, tally.groups))


def add_up(summaries: Iterable[Summary], command: str | None = None) -> Summary:
    """Return the sum of several. With `command`, the rows and their totals are of it alone."""
    total, rows = Summary(), []
    for summary in summaries:
        rows += [row for row in summary.commands if command in (None, row.command)]
        total.has_means &= summary.has_means
        for name in (*_EVENTS, "stall_ms"):
            setattr(total, name, getattr(total, name) + getattr(summary, name))
        for basis, ms in summary.basis_ms.items():
            total.basis_ms[basis] += ms
    return _with_rows(total, rows)


def _row_of(group: Group) -> CommandSummary:
    first = group.first
    widths = ranges.shipped()[ranges.kind_of(first.command, first.ops)]
    sums_ms = group.charged_ms, group.assumed_ms, group.expected_ms, group.inflated_ms
    low_ms, high_ms = ranges.around(widths, group.basis, *(round(ms, 6) for ms in sums_ms))
    row = CommandSummary(first.command, basis=group.basis, max_ms=group.max_ms)
    row.count, row.requests = group.count, group.count - group.resent
    row.failed = group.count if first.rc else 0
    if first.refused:
        row.refused, row.refused_for = group.count, [first.refused]
    row.charged_ms, row.expected_ms = group.charged_ms, group.expected_ms
    row.charged_low_ms, row.charged_high_ms = low_ms, high_ms
    row.delivered_ms, row.charged_mj = group.delivered_ms, group.charged_mj
    return row


def _with_rows(total: Summary, parts: Iterable[CommandSummary]) -> Summary:
    rows: dict[str, CommandSummary] = {}
    for part in parts:
        row = rows.get(part.command) or rows.setdefault(part.command, CommandSummary(part.command))
        _add(row, part)
        row.failed += part.failed
        row.max_ms = max(row.max_ms, part.max_ms)
        row.basis = max(row.basis, part.basis, key=BASES.index)
        row.refused_for = sorted({*row.refused_for, *part.refused_for})
    for row in rows.values():
        _round(row)
        row.mean_ms = round(row.charged_ms / row.count, 6)
        _add(total, row)
    _round(total)
    total.commands = sorted(rows.values(), key=lambda row: (-row.charged_ms, row.command))
    total.basis_ms = {basis: round(ms, 6) for basis, ms in total.basis_ms.items()}
    return total


def _add(total: Summary | CommandSummary, part: CommandSummary) -> None:
    for name in (*_COUNTS, *_TIMES):
        setattr(total, name, getattr(total, name) + getattr(part, name))
    if part.charged_mj is not None:
        total.charged_mj = (total.charged_mj or 0.0) + part.charged_mj


def _round(total: Summary | CommandSummary) -> None:
    """Remove the error of floating-point sums: a trace has six decimals."""
    for name in _TIMES:
        setattr(total, name, round(getattr(total, name), 6))
    if total.charged_mj is not None:
        total.charged_mj = round(total.charged_mj, 6)

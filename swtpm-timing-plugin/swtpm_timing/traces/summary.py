"""Adds a trace up, command by command."""

from array import array
from collections.abc import Iterable, Sequence
from copy import copy
from ctypes import Array, c_double
from dataclasses import dataclass, field, replace

from swtpm_timing import pricing
from swtpm_timing.pricing import BASES, Pricer, totals
from swtpm_timing.traces import ranges
from swtpm_timing.traces.batches import Batch, Group, batches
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
    accumulator = Accumulator()
    for batch in batches(records):
        accumulator.add(batch)
    return accumulator.summaries()[0]


class Accumulator:
    """Adds batches up: as they were charged, or else as each of `pricers` would charge them.

    Each pricer comes with whether its profile has energy.
    """

    def __init__(self, pricers: Sequence[tuple[Pricer, bool]] = ()) -> None:
        self._pricers = pricers
        self._shared = Summary()  # what does not depend on the price
        self._rows: dict[str, tuple[int, CommandSummary]] = {}
        self._sums = [(totals.Row * 0)() for _ in range(len(pricers) or 1)]
        self._basis_ms = [(c_double * len(BASES))() for _ in self._sums]
        self._widths = {kind: ranges.packed(one) for kind, one in ranges.shipped().items()}

    def add(self, batch: Batch) -> None:
        groups = (totals.Group * len(batch.groups))(*map(self._count, batch.groups))
        if any(group.example.stall_ms for group in batch.groups):
            for group in batch.in_order():
                self._shared.stall_ms += group.example.stall_ms
        if len(self._sums[0]) < len(self._rows):
            self._sums = [(totals.Row * (2 * len(self._rows)))(*old) for old in self._sums]
        columns = totals.address(batch.group_of), totals.address(batch.columns["delivered_ms"])
        packed = totals.Batch(len(batch.group_of), *columns, len(groups), groups)
        (self._add_repriced if self._pricers else self._add_recorded)(batch, packed)

    def summaries(self) -> list[Summary]:
        energies: list[bool | None] = [has_energy for _, has_energy in self._pricers] or [None]
        return list(map(self._summary, self._sums, self._basis_ms, energies))

    def _count(self, group: Group) -> totals.Group:
        one, shared = group.example, self._shared
        if one.command not in self._rows:
            self._rows[one.command] = len(self._rows), CommandSummary(one.command)
        place, row = self._rows[one.command]
        row.count += group.count
        row.failed += group.count * (one.rc != 0)
        shared.late += group.count * one.late
        shared.interrupted += group.count * (one.interrupted is not None)
        shared.faulted += group.count * (one.fault is not None)
        if not self._pricers:
            shared.changes += group.count * (one.changed is not None)
            row.charged_mj = row.charged_mj if one.charged_mj is None else 0.0
        widths = self._widths[ranges.kind_of(one.command, one.ops)]
        mean_ms = -1 if one.mean_ms is None else one.mean_ms
        return totals.Group(widths, place, mean_ms, one.inflated_ms, BASES.index(one.basis))

    def _add_recorded(self, batch: Batch, packed: totals.Batch) -> None:
        columns = (totals.address(batch.columns[name]) for name in totals.COLUMNS[:3])
        totals.add_recorded(self._sums[0], self._basis_ms[0], packed, *columns)

    def _add_repriced(self, batch: Batch, packed: totals.Batch) -> None:
        each = [pricing.packed(group.example.work) for group in batch.groups]
        works = (pricing.PackedWork * len(each))(*each)
        idle_ns = array("q", [round(ms * 1e6) for ms in batch.columns["idle_ms"]])
        idle = totals.address(idle_ns)
        for (pricer, _), sums, bases in zip(self._pricers, self._sums, self._basis_ms, strict=True):
            if not totals.add_repriced(sums, bases, packed, pricer.handle, works, idle):
                raise MemoryError

    def _summary(
        self, sums: "Array[totals.Row]", basis_ms: "Array[c_double]", has_energy: bool | None
    ) -> Summary:
        rows = {}
        for place, counted in self._rows.values():
            own = sums[place]
            row = rows[counted.command] = copy(counted)
            row.charged_ms, row.max_ms, row.basis = own.charged_ms, own.max_ms, BASES[own.basis]
            row.charged_low_ms, row.charged_high_ms = own.range_ms.low, own.range_ms.high
            row.delivered_ms = own.delivered_ms
            row.charged_mj = own.charged_mj if has_energy or row.charged_mj is not None else None
        return _totalled(
            replace(self._shared, basis_ms=dict(zip(BASES, basis_ms, strict=True))), rows
        )


def add_up(summaries: Iterable[Summary], command: str | None = None) -> Summary:
    """Return the sum of several. With `command`, the rows and their totals are of it alone."""
    total = Summary()
    rows: dict[str, CommandSummary] = {}
    for summary in summaries:
        for row in summary.commands:
            if command in (None, row.command):
                _add_to_row(rows.setdefault(row.command, CommandSummary(row.command)), row)
        for name in ("late", "interrupted", "faulted", "stall_ms", "changes"):
            setattr(total, name, getattr(total, name) + getattr(summary, name))
        for basis, ms in summary.basis_ms.items():
            total.basis_ms[basis] += ms
    return _totalled(total, rows)


def _add_to_row(row: CommandSummary, part: CommandSummary) -> None:
    _add(row, part)
    row.failed += part.failed
    row.max_ms = max(row.max_ms, part.max_ms)
    row.basis = max(row.basis, part.basis, key=BASES.index)


def _totalled(summary: Summary, rows: dict[str, CommandSummary]) -> Summary:
    for row in rows.values():
        _round(row)
        row.mean_ms = round(row.charged_ms / row.count, 6)
        _add(summary, row)
    _round(summary)
    summary.commands = sorted(rows.values(), key=lambda row: (-row.charged_ms, row.command))
    summary.basis_ms = {basis: round(ms, 6) for basis, ms in summary.basis_ms.items()}
    return summary


def _add(total: Summary | CommandSummary, part: CommandSummary) -> None:
    total.count += part.count
    total.charged_ms += part.charged_ms
    total.delivered_ms += part.delivered_ms
    if part.charged_mj is not None:
        total.charged_mj = (total.charged_mj or 0.0) + part.charged_mj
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

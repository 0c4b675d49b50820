"""Groups the commands of traces by the work that they did.

A run of a million commands has few kinds of work. Summaries, findings, rankings and checks all
start from these groups.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import tee
from operator import attrgetter

import msgspec

from swtpm_timing.pricing import BASES, Work
from swtpm_timing.traces.reader import Record

# Beyond so many groups of one command, those of similar size are merged, to bound the memory.
_MAX_EXACT_GROUPS = 32
_MAX_LISTED_KEYS = 1000
_ALWAYS_EXACT_BYTES = 512  # a larger request may exceed a chip's max_command_size

# TPM_RC_YIELDED, TPM_RC_TESTING and TPM_RC_RETRY; TPM 1.2's TPM_RETRY and TPM_DOING_SELFTEST.
_SEND_AGAIN = frozenset((0x908, 0x90A, 0x922, 0x800, 0x802))

_KIND = ("command", "variant", "rc", "template", "needs", "refused", "assumed_work", "key_use")
_kind_of = attrgetter(*_KIND)
_kind_and_sizes_of = attrgetter(*_KIND, "in_bytes", "out_bytes", "ops")
_encode = msgspec.msgpack.Encoder().encode


@dataclass(slots=True, eq=False)
class Group:
    """Commands that did the same work as `first`, which is in `trace`, and their sums."""

    first: Record
    trace: str
    basis: str  # the weakest
    merged_counts: Counter[str] | None = None  # of all bytes and ops, where sizes differ
    count: int = 0
    resent: int = 0
    charged_ms: float = 0.0
    expected_ms: float = 0.0
    assumed_ms: float = 0.0
    inflated_ms: float = 0.0
    max_ms: float = 0.0
    delivered_ms: float = 0.0
    charged_mj: float | None = None

    @property
    def work(self) -> Work:
        """Prices are linear in sizes, so merged commands are priced at their mean size."""
        work = replace(self.first.work, idle_ms=0.0)
        if self.merged_counts is None:
            return work
        mean = {op: round(total / self.count) for op, total in self.merged_counts.items()}
        ops = {op: mean[op] for op in work.ops}
        return replace(work, in_bytes=mean["in_byte"], out_bytes=mean["out_byte"], ops=ops)

    @property
    def counts(self) -> Counter[str]:
        """How often each op occurs in the whole group."""
        each = self.first.work.counts
        return self.merged_counts or Counter({op: each[op] * self.count for op in each})


@dataclass
class Tally:
    """With `is_exact`, groups are never merged. `events` counts what befell single commands."""

    is_exact: bool = False
    awaiting_resend: set[tuple[str, str]] = field(default_factory=set)  # by trace and command
    groups: list[Group] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)
    stall_ms: float = 0.0
    _by_key: dict[bytes, Group] = field(default_factory=dict)
    _exact_groups: Counter[str] = field(default_factory=Counter)
    _rsa_keys: list[tuple[Group, float]] = field(default_factory=list)
    _idle_ms: float = 0.0  # since the last RSA key

    def add(self, records: Iterable[Record], trace: str = "") -> None:
        for _ in self.adding(records, trace):
            pass

    def noting(self, records: Iterable[Record]) -> Iterator[Record]:
        """Add each command in turn, and yield it."""
        ours, theirs = tee(records)
        return (record for _, record in zip(self.adding(ours), theirs, strict=True))

    def adding(self, records: Iterable[Record], trace: str = "") -> Iterator[Group]:
        """Add each command in turn, and yield its group."""
        for record in records:
            key = _encode((_kind_and_sizes_of(record), record.basis == "measured"))
            group = self._by_key.get(key) or self._group_for(key, record, trace)
            charged_ms = record.charged_ms
            group.count += 1
            group.charged_ms += charged_ms
            group.expected_ms += charged_ms if record.mean_ms is None else record.mean_ms
            group.assumed_ms += record.assumed_ms
            group.inflated_ms += record.inflated_ms
            group.delivered_ms += record.delivered_ms
            if charged_ms > group.max_ms:
                group.max_ms = charged_ms
            if record.charged_mj is not None:
                group.charged_mj = (group.charged_mj or 0.0) + record.charged_mj
            if record.basis != group.basis:
                group.basis = max(group.basis, record.basis, key=BASES.index)
            if record.rc or self.awaiting_resend:
                self._note_resend(record, group, trace)
            if record.late or record.interrupted or record.fault or record.changed is not None:
                self._note_events(record)
            self._idle_ms += record.idle_ms
            if b"rsa_keygen" in key and len(self._rsa_keys) < _MAX_LISTED_KEYS:
                self._rsa_keys.append((group, self._idle_ms))
                self._idle_ms = 0.0
            yield group

    def works(self) -> list[tuple[Work, int]]:
        """Return each kind of work with its count.

        RSA keys are listed one by one, each with the idle time before it, in which a chip may have
        looked for primes.
        """
        keys = [(replace(group.work, idle_ms=ms), 1) for group, ms in self._rsa_keys]
        listed = Counter(group for group, _ in self._rsa_keys)
        rest = ((group.work, group.count - listed[group]) for group in self.groups)
        return keys + [(work, count) for work, count in rest if count]

    def _group_for(self, key: bytes, record: Record, trace: str) -> Group:
        if self._exact_groups[record.command] < (math.inf if self.is_exact else _MAX_EXACT_GROUPS):
            self._exact_groups[record.command] += 1
            return self._new_group(key, record, trace)
        counts = record.work.counts
        sizes = {op: count.bit_length() for op, count in counts.items()}
        sizes |= {op: -count for op, count in record.ops.items() if count < 8}  # kept exact
        large = record.in_bytes if record.in_bytes > _ALWAYS_EXACT_BYTES else 0
        key = _encode((_kind_of(record), record.basis == "measured", sizes, large))
        group = self._by_key.get(key) or self._new_group(key, record, trace)
        group.merged_counts = group.merged_counts or Counter()
        group.merged_counts.update(counts)
        return group

    def _new_group(self, key: bytes, record: Record, trace: str) -> Group:
        self._by_key[key] = Group(record, trace, record.basis)
        self.groups.append(self._by_key[key])
        return self._by_key[key]

    def _note_resend(self, record: Record, group: Group, trace: str) -> None:
        key = trace, record.command
        group.resent += key in self.awaiting_resend
        if record.rc in _SEND_AGAIN:
            self.awaiting_resend.add(key)
        else:
            self.awaiting_resend.discard(key)

    def _note_events(self, record: Record) -> None:
        self.events["late"] += record.late
        self.events["interrupted"] += record.interrupted is not None
        self.events["faulted"] += record.fault is not None
        self.events["changes"] += record.changed is not None
        self.stall_ms += record.stall_ms

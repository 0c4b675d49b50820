"""A trace in batches, in which commands that did the same work are grouped.

A long run has few kinds of work. So Python handles each group once, and each command only inside
`map`, `zip` and the like.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, islice
from operator import attrgetter
from typing import Any

import msgspec

from swtpm_timing.traces.reader import Record

_SIZE = 8192
_SHARED = attrgetter(
    *("command", "variant", "rc", "in_bytes", "out_bytes", "template"),
    *("basis", "mean_ms", "inflated_ms", "late", "interrupted", "fault", "stall_ms"),
)


class Group:
    """`example` is any one of the commands. They all have its `ops` and its `_SHARED` fields."""

    __slots__ = ("command", "count", "example")

    def __init__(self, example: Record, count: int) -> None:
        self.example, self.command, self.count = example, example.command, count


class Batch:
    """`group_of` has each record's place among the `groups`."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        places: defaultdict[object, int] = defaultdict(count().__next__)
        ops = map(msgspec.msgpack.Encoder().encode, self.column("ops"))
        keys = zip(map(_SHARED, records), ops, strict=True)
        self.group_of = list(map(places.__getitem__, keys))
        examples = dict(zip(self.group_of, records, strict=True)).values()
        self.groups = list(map(Group, examples, Counter(self.group_of).values()))

    def column(self, name: str) -> Iterator[Any]:
        return map(attrgetter(name), self.records)

    def numbers(self, name: str) -> "array[float]":
        return array("d", list(self.column(name)))

    def in_order(self) -> Iterator[Group]:
        return map(self.groups.__getitem__, self.group_of)


def batches(records: Iterable[Record]) -> Iterator[Batch]:
    rest = iter(records)
    while some := list(islice(rest, _SIZE)):
        yield Batch(some)

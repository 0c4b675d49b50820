"""A trace in batches, in which commands that did the same work are grouped.

A long run has few kinds of work. So Python handles each group once, and each command only in C.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter

import msgspec

from swtpm_timing.pricing import totals
from swtpm_timing.traces.reader import Record, Trace

_RECORDS, _CHARACTERS = 2048, 1 << 21
_SHARED = attrgetter(
    *("command", "variant", "rc", "in_bytes", "out_bytes", "template", "ops", "basis"),
    *("mean_ms", "inflated_ms", "late", "interrupted", "fault", "stall_ms", "changed"),
)


class Group:
    """`example` is one of the commands. They all have its `_SHARED` fields, and energy or none."""

    __slots__ = ("command", "count", "example")

    def __init__(self, example: Record, count: int) -> None:
        self.example, self.command, self.count = example, example.command, count


@dataclass(frozen=True)
class Batch:
    """`group_of` has each command's place among the `groups`, and `columns` its other numbers."""

    groups: list[Group]
    group_of: "array[int]"
    columns: Mapping[str, "array[float]"]

    def in_order(self) -> Iterator[Group]:
        return map(self.groups.__getitem__, self.group_of)


def batches(records: Iterable[Record]) -> Iterator[Batch]:
    if not isinstance(records, Trace):
        yield from _of_records(iter(records))
        return
    for text, lines, its_records in records.blocks(_CHARACTERS):
        yield from [batch] if (batch := _of_text(text, lines)) else _of_records(its_records)


def _of_text(text: str, lines: int) -> Batch | None:
    """Return None if there may be anything to say about one of the lines."""
    data = text.encode()
    if not data.endswith(b"\n"):
        return None
    group_of, starts = array("I", [0]) * lines, array("I", [0]) * lines
    numbers = array("d", [0]) * (lines * len(totals.COLUMNS))
    filled = totals.address(group_of), totals.address(starts), totals.address(numbers)
    found = totals.scan(data, len(data), lines, *filled)
    texts = (data[start : data.index(b"\n", start)] for start in starts[:found])
    try:
        examples = [msgspec.json.decode(line, type=Record) for line in texts]
    except (msgspec.DecodeError, RecursionError):
        return None
    if not examples or any(one.last for one in examples):
        return None
    columns = {name: numbers[at * lines :][:lines] for at, name in enumerate(totals.COLUMNS)}
    return _batch(examples, group_of, columns)


def _of_records(records: Iterator[Record]) -> Iterator[Batch]:
    encode = msgspec.json.Encoder().encode
    while some := list(islice(records, _RECORDS)):
        places: defaultdict[bytes, int] = defaultdict(count().__next__)
        keys = (encode((_SHARED(one), one.charged_mj is None)) for one in some)
        group_of = array("I", map(places.__getitem__, keys))
        columns = {
            name: array("d", [number or 0.0 for number in map(attrgetter(name), some)])
            for name in totals.COLUMNS
        }
        yield _batch(dict(zip(group_of, some, strict=True)).values(), group_of, columns)


def _batch(
    examples: Iterable[Record], group_of: "array[int]", columns: Mapping[str, "array[float]"]
) -> Batch:
    return Batch(list(map(Group, examples, Counter(group_of).values())), group_of, columns)

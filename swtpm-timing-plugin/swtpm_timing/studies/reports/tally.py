"""The work of a cell's trusted phases, with equal commands counted together.

A run of a million commands has few kinds of work, so a tally is priced on any chip in a moment.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice

from swtpm_timing import traces
from swtpm_timing.errors import InputError
from swtpm_timing.pricing import OPS, Work
from swtpm_timing.studies.reports.timeline import Timeline
from swtpm_timing.studies.results import Finished
from swtpm_timing.traces.checking import Demands
from swtpm_timing.traces.patterns import Patterns

# Beyond so many kinds of work, those of nearly the same size are priced at their mean.
MAX_KINDS = 1000

_BATCH = 50_000
_FROM_PRIMES = frozenset(op for op in OPS if op.startswith("rsa_keygen"))

# The command, its variant, its return code, the bytes in and out, and then each op and its count.
_Kind = tuple[str, str, int, int, int, tuple[tuple[str, int], ...]]


@dataclass
class Tally:
    """`works` holds each kind with its count. Each RSA key generation is listed, with the idle
    time since the one before, because a chip may have used that time to look for them."""

    works: list[tuple[Work, int]] = field(default_factory=list)
    fingerprints: Counter[str] = field(default_factory=Counter)  # equal where the work was equal
    demands: Demands = field(default_factory=Demands)

    def add_fingerprints(self, kinds: Mapping[_Kind, int]) -> None:
        for kind, count in kinds.items():
            self.fingerprints[kind[0]] += hash(kind) * count


def read(run: Finished, timeline: Timeline | None = None) -> Tally:
    tally, merged = Tally(), _Merged()
    kinds: defaultdict[_Kind, int] = defaultdict(int)
    idle_ms = 0.0
    for guest, _, records in _trusted(run, timeline):
        tally.demands.add(records, guest)
        for record in records:
            ops = tuple(record.ops.items())
            kind = record.command, record.variant, record.rc, record.in_bytes, record.out_bytes, ops
            idle_ms += record.idle_ms
            if record.template and not record.rc:
                tally.fingerprints[record.command] += hash(record.template)
            if not _FROM_PRIMES.isdisjoint(record.ops) and len(tally.works) < MAX_KINDS:
                tally.works.append((replace(_work(kind), idle_ms=idle_ms), 1))
                tally.add_fingerprints({kind: 1})
                idle_ms = 0.0
                continue
            kinds[kind] += 1
            if len(kinds) > _BATCH:
                tally.add_fingerprints(kinds)
                merged.take(kinds)
    tally.add_fingerprints(kinds)
    if merged.sums or len(kinds) > MAX_KINDS:
        merged.take(kinds)
    tally.works += [*merged.means(), *((_work(kind), count) for kind, count in kinds.items())]
    return tally


def _trusted(
    run: Finished, timeline: Timeline | None
) -> Iterator[tuple[str, str, list[traces.Record]]]:
    """Yield the trusted phases' commands in batches, and show the timeline those of all phases."""
    for guest, path in run.traces.items():
        records, at = iter(traces.read(path)), 1
        for phase in run.result.phases:
            first, stop = phase.seqs.get(guest, (at, at))
            if not at <= first <= stop:
                raise InputError(f"{path.parent}: the phases' commands overlap")
            own, seen = islice(records, first - at, stop - at), 0
            while batch := list(islice(own, 500)):
                seen += len(batch)
                if timeline:
                    timeline.add(guest, batch)
                if phase.kind == "trusted":
                    yield guest, phase.name, batch
            if seen < stop - first:
                raise InputError(f"{path}: commands are missing; delete its folder and run again")
            at = stop


def patterns_of(run: Finished) -> Patterns:
    patterns = Patterns()
    for (guest, phase), batches in groupby(_trusted(run, None), lambda batch: batch[:2]):
        patterns.add(chain.from_iterable(batch[2] for batch in batches), guest, phase)
    return patterns


def _work(kind: _Kind) -> Work:
    command, variant, rc, in_bytes, out_bytes, ops = kind
    return Work(command, in_bytes, out_bytes, dict(ops), variant, rc)


class _Merged:
    """Sums of the kinds whose sizes agree in their leading bits. Prices are linear in sizes."""

    def __init__(self) -> None:
        self.sums: dict[tuple[object, ...], tuple[_Kind, list[int]]] = {}

    def take(self, kinds: dict[_Kind, int]) -> None:
        for kind, count in kinds.items():
            command, variant, rc, in_bytes, out_bytes, ops = kind
            key = (
                *(command, variant, rc != 0, in_bytes.bit_length(), out_bytes.bit_length()),
                *[(op, size if size < 8 else 4 + size.bit_length()) for op, size in ops],
            )
            _, sums = self.sums.setdefault(key, (kind, [0] * (3 + len(ops))))
            for index, size in enumerate((1, in_bytes, out_bytes, *[size for _, size in ops])):
                sums[index] += size * count
        kinds.clear()

    def means(self) -> Iterator[tuple[Work, int]]:
        for kind, (count, *sums) in self.sums.values():
            in_bytes, out_bytes, *sizes = (round(total / count) for total in sums)
            work = _work(kind)
            ops = dict(zip(work.ops, sizes, strict=True))
            yield replace(work, in_bytes=in_bytes, out_bytes=out_bytes, ops=ops), count

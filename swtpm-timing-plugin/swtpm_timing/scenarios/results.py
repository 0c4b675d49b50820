"""What a run measured. The chip's time comes from the traces, the rest from the host's clock."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from swtpm_timing import traces
from swtpm_timing.options import Options
from swtpm_timing.scenarios.boot_phases import Unit
from swtpm_timing.scenarios.definition import Value
from swtpm_timing.scenarios.run import Kind, Span

FORMAT = 1
PACKAGES = ".packages.txt"  # after a guest's name, beside its trace


@dataclass(frozen=True)
class Phase:
    """One phase. On stock swtpm there is no trace, so `tpm` and `other_ms` are None."""

    name: str
    kind: Kind
    refusal: str | None
    elapsed_ms: float
    other_ms: float | None  # not spent waiting for a TPM: the guests' CPUs, ssh, the host's side
    tpm: traces.Summary | None
    seqs: dict[str, tuple[int, int]]  # by guest: its first command, and the one after its last
    time: float  # the host's Unix time at its start
    units: list[Unit] = field(default_factory=list)  # of a boot's phase that systemd ran
    critical_ms: float | None = None  # of a boot's phase: the time that any machine waits for
    operations: int | None = None


@dataclass(frozen=True)
class Result:
    scenario: str
    tpm_version: str
    profile: str | None
    profile_digest: str | None
    options: Options
    parameters: dict[str, Value]
    accelerator: str
    image_digest: str
    phases: list[Phase]
    tpm: traces.Summary | None  # of the trusted phases together
    metrics: dict[str, float | str]
    other_options: dict[str, Value] = field(default_factory=dict)  # those not at their defaults

    def __post_init__(self) -> None:
        others: dict[str, Any] = self.other_options  # Older results have these only here.
        object.__setattr__(self, "options", replace(self.options, **others))

    def phase(self, name: str) -> Phase:
        return {phase.name: phase for phase in self.phases}[name]

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def phases(spans: Sequence[Span], files: Mapping[str, Path]) -> list[Phase]:
    """Give each span its commands, in one pass over each guest's trace."""
    reader = _Reader(files)
    done = []
    for span in spans:
        tpm = traces.summarize(reader.records(span)) if files else None
        # TPMs of two guests can be busy at once, and then their sum can pass the time elapsed.
        other_ms = max(0.0, span.elapsed_ms - tpm.delivered_ms) if tpm else None
        seqs = {guest: (seqs.start, seqs.stop) for guest, seqs in span.seqs.items()}
        times = span.elapsed_ms, other_ms, tpm, seqs, span.time
        done.append(
            Phase(
                span.name,
                span.kind,
                span.refusal,
                *times,
                span.units,
                span.critical_ms,
                span.operations,
            )
        )
    return done


def trusted_total(spans: Sequence[Span], files: Mapping[str, Path]) -> traces.Summary | None:
    if not files:
        return None
    reader = _Reader(files)
    trusted = (span for span in spans if span.kind == "trusted")
    return traces.summarize(record for span in trusted for record in reader.records(span))


class _Reader:
    """Hands out the records of spans that are asked for in order."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._records = {guest: iter(traces.read(path)) for guest, path in files.items()}
        self._next_seq = dict.fromkeys(files, 1)

    def records(self, span: Span) -> Iterator[traces.Record]:
        for guest, seqs in span.seqs.items():
            at, self._next_seq[guest] = self._next_seq[guest], seqs.stop
            yield from islice(self._records[guest], seqs.start - at, seqs.stop - at)

"""What a scenario's code is given: its guests and parameters, and ways to mark its phases."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from swtpm_timing._support.messages import Progress, printable, quiet
from swtpm_timing.errors import Error, Refused
from swtpm_timing.guests.guest import Guest
from swtpm_timing.guests.ssh import CommandFailed
from swtpm_timing.scenarios import boot_phases
from swtpm_timing.scenarios.boot_log import KINDS, Ready
from swtpm_timing.scenarios.boot_phases import Unit
from swtpm_timing.tpm.wire import TpmError

Kind = Literal["baseline", "setup", "trusted", "attack"]


@dataclass
class Span:
    """A phase as it was seen from the host."""

    name: str
    kind: Kind
    elapsed_ms: float = 0.0
    seqs: dict[str, range] = field(default_factory=dict)  # of its TPM commands, by traced guest
    refusal: str | None = None
    time: float = field(default_factory=time.time)  # of its start, as traces give theirs
    units: list[Unit] = field(default_factory=list)
    critical_ms: float | None = None
    operations: int | None = None


class Phases:
    """Records the phases of one run. They follow one another, and do not nest."""

    def __init__(self, traces: Mapping[str, Path | None], progress: Progress = quiet) -> None:
        self.traces = {guest: path for guest, path in traces.items() if path}
        self.spans: list[Span] = []
        self.metrics: dict[str, float | str] = {}
        self.current: Span | None = None  # stays set when a phase fails
        self._progress = progress
        self._cursors = {guest: _Cursor(path) for guest, path in self.traces.items()}

    def baseline(self, name: str, operations: int | None = None) -> AbstractContextManager[Span]:
        """Mark the application as it runs without a TPM."""
        return self._span(name, "baseline", operations)

    def setup(self, name: str) -> AbstractContextManager[Span]:
        """Mark what is done only once, such as an enrolment. Totals leave it out."""
        return self._span(name, "setup")

    def phase(self, name: str, operations: int | None = None) -> AbstractContextManager[Span]:
        """Mark a step of the trusted application, which may do so many `operations`."""
        return self._span(name, "trusted", operations)

    @contextmanager
    def _span(self, name: str, kind: Kind, operations: int | None = None) -> Iterator[Span]:
        if self.current:
            raise Error(f"phase {name} starts inside another: phases do not nest")
        if any(span.name == name for span in self.spans):
            raise Error(f"two phases are named {name}")
        self._progress(name)
        span = self.current = Span(name, kind, operations=operations)
        first = {guest: cursor.next_seq() for guest, cursor in self._cursors.items()}
        start = time.monotonic()
        yield span
        span.elapsed_ms = (time.monotonic() - start) * 1000
        span.seqs = {guest: range(first[guest], self._cursors[guest].next_seq()) for guest in first}
        self.spans.append(span)
        self.current = None


class Run(Phases):
    """One run of a scenario."""

    def __init__(
        self,
        guests: Mapping[str, Guest],
        tpm_version: str,
        parameters: Mapping[str, Any],
        progress: Progress = quiet,
        keep: Path | None = None,
    ) -> None:
        super().__init__({name: guest.trace for name, guest in guests.items()}, progress)
        self.keep = keep  # the folder for the files that outlive the run, if there is one
        self.guests = guests
        self.tpm_version = tpm_version
        self.parameters = parameters

    @property
    def guest(self) -> Guest:
        """The first guest, which in most scenarios is the only one."""
        return next(iter(self.guests.values()))

    @contextmanager
    def attack(self, name: str, refused_with: str) -> Iterator[None]:
        """Mark a step that a verifier, a guest's command or the TPM must refuse.

        `refused_with` is a regular expression, searched for in the message or the command's stderr.
        """
        with self._span(name, "attack") as span:
            try:
                yield
            except (Refused, CommandFailed, TpmError) as error:
                reason = error.stderr if isinstance(error, CommandFailed) else str(error)
                found = re.search(refused_with, reason)
                if not found:
                    wrong = f"the attack failed, but not with {refused_with!r}: {error}"
                    raise Error(wrong) from error
                span.refusal = printable(found[0])
            else:
                raise Error("the attack was not refused")

    def boot(self, kind: str = Ready.kind, value: str = Ready.value) -> None:
        """Power the first guest on, and make phases of its boot. See `Ready` for its end."""
        if self.spans or self.current:
            raise Error("a boot comes before any other phase")
        if kind not in KINDS:
            raise Error(f"a boot ends with one of {', '.join(KINDS)}, not with {kind!r}")
        self._progress(boot_phases.WHOLE)
        self.current = Span(boot_phases.WHOLE, "trusted")
        seen = boot_phases.watch(self.guest, Ready(kind, value))
        parts = boot_phases.of(seen)
        for part in parts:
            span = Span(part.name, "baseline" if part.name == boot_phases.AFTER else "trusted")
            span.time, span.elapsed_ms = part.start, (part.end - part.start) * 1000
            span.seqs = {next(iter(self.guests)): part.seqs} if self.guest.trace else {}
            span.units, span.critical_ms = part.units, part.critical_ms
            self.spans.append(span)
        self.metrics |= boot_phases.checks(seen, parts)
        self.current = None

    def check(self, holds: bool, otherwise: str) -> None:
        """End the run with a message unless something holds."""
        if not holds:
            raise Error(otherwise)

    def report(self, name: str, value: float | str) -> None:
        """Add a figure of the scenario's own to the result. Put its unit in the name."""
        self.metrics[name] = value

    def report_percentiles(self, name: str, times_ms: Sequence[float]) -> None:
        """Report the 50th, 95th and 99th percentile, by nearest rank, as NAME_p50_ms and so on."""
        for percent in (50, 95, 99):
            rank = math.ceil(len(times_ms) * percent / 100)
            self.report(f"{name}_p{percent}_ms", round(sorted(times_ms)[rank - 1], 1))


class _Cursor:
    """Follows a growing trace.

    A command's line is written before the guest gets the reply. Once the guest says that it is
    done, all its commands are in the file, so no clock is needed to assign them to a phase.
    """

    def __init__(self, trace: Path) -> None:
        self._trace = trace
        self._offset = 0
        self._lines = 0

    def next_seq(self) -> int:
        with self._trace.open("rb") as file:
            file.seek(self._offset)
            while block := file.read(1 << 20):
                self._lines += block.count(b"\n")
            self._offset = file.tell()
        return self._lines  # the header, and one line for each seq so far

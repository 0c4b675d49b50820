"""Finds what is missing from a finished cell, so that no gate judges what it has not seen."""

from pathlib import Path

import msgspec

from swtpm_timing.studies.results import Finished
from swtpm_timing.traces import Record, Summary, add_up

_BLOCK = 1 << 20


def problem_with(run: Finished) -> str | None:
    """Return why a timed cell's figures cannot be trusted, if there is a reason."""
    phases = run.result.phases
    if run.result.tpm is None or any(phase.tpm is None for phase in phases):
        return "its result lacks the TPM's commands"
    for phase in phases:
        spanned = sum(stop - first for first, stop in phase.seqs.values())
        if phase.tpm and not spanned == phase.tpm.count == add_up([phase.tpm]).count:
            return f"the commands of the phase {phase.name} do not add up"
    trusted = add_up(phase.tpm for phase in phases if phase.kind == "trusted" and phase.tpm)
    if _counts(trusted) != _counts(add_up([run.tpm])) or trusted.count != run.tpm.count:
        return "its phases do not add up to its total"
    for guest, path in run.traces.items():
        needed = max(phase.seqs[guest][1] - 1 for phase in phases if guest in phase.seqs)
        if cause := _problem_with_trace(path, needed):
            return f"the trace {path.name} {cause}"
    return None


def _counts(summary: Summary) -> dict[str, int]:
    return {row.command: row.count for row in summary.commands}


def _problem_with_trace(path: Path, needed: int) -> str | None:
    """Lines are only counted, so that this takes no time. The last says if there were more."""
    if not path.is_file():
        return "is missing"
    count, first, last = -1, b"", b""
    with path.open("rb", _BLOCK) as file:
        for line in file:
            if not line.isspace():
                count, first, last = count + 1, line if count == 0 else first, line
    if count < needed:
        return f"has {max(count, 0)} of {needed} commands"
    if not count:
        return None
    try:
        oldest, newest = (msgspec.json.decode(line, type=Record) for line in (first, last))
    except msgspec.DecodeError:
        return "is cut off"
    if newest.last:
        return "reached its limit of size, so later commands are missing: raise trace_mib"
    return None if newest.seq - oldest.seq + 1 == count else "has lost or repeats some commands"

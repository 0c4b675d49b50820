"""The verdicts of a CI gate, the checks that no evidence is missing, and JUnit XML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec

from swtpm_timing._support import outfile
from swtpm_timing.studies.results import STOCK, Finished, Results
from swtpm_timing.traces import Record, Summary, add_up

Verdict = Literal["passed", "failed", "skipped"]

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


_BLOCK = 1 << 20


@dataclass(frozen=True)
class Check:
    """`subject` is a workload on a profile, `name` what was checked, `detail` what was found."""

    subject: str
    name: str
    verdict: Verdict
    detail: str


def completeness(results: Results) -> list[Check]:
    """Fail for each cell that is unfinished or not whole: missing data must not pass."""
    unfinished = set(results.unfinished)
    checks = [
        Check(
            f"{cell.workload} on {cell.profile or STOCK}",
            f"repeat {cell.repeat} finishes",
            "failed",
            results.failures.get(cell.id, "it has not run"),
        )
        for cell in results.manifest.cells
        if cell.id in results.failures or cell in unfinished
    ]
    checks += [
        Check(
            f"{cell.workload} on {cell.profile}",
            f"repeat {cell.repeat} is whole",
            "failed",
            problem,
        )
        for run in results.finished
        if (cell := run.cell).profile and (problem := problem_with(run))
    ]
    name, count = results.manifest.name, len(results.finished)
    verdict: Verdict = "passed" if results.series() else "failed"
    return checks or [Check(name, "every cell finishes", verdict, f"{count} cells")]


def failed(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.verdict == "failed"]


def write_junit(path: Path, name: str, checks: Sequence[Check]) -> None:
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=_clean(name),
        tests=str(len(checks)),
        failures=str(len(failed(checks))),
        errors="0",
        skipped=str(sum(check.verdict == "skipped" for check in checks)),
    )
    for check in checks:
        case = SubElement(
            suite, "testcase", classname=_clean(check.subject), name=_clean(check.name)
        )
        detail = _clean(check.detail)
        if check.verdict == "passed":
            SubElement(case, "system-out").text = detail
        else:
            tag = "failure" if check.verdict == "failed" else "skipped"
            SubElement(case, tag, message=detail.partition("\n")[0]).text = detail
    ElementTree.indent(root)
    with outfile.replacing(path) as file:
        file.write('<?xml version="1.0" encoding="utf-8"?>\n')
        file.write(ElementTree.tostring(root, "unicode") + "\n")


def _clean(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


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
    if not all(phase.tpm.has_means for phase in phases if phase.tpm):
        return "it has no mean times, and its profile is not at hand to work them out: run it again"
    return None


def _counts(summary: Summary) -> dict[str, int]:
    return {row.command: row.count for row in summary.commands}


def _problem_with_trace(path: Path, needed: int) -> str | None:
    """Count the lines, and parse only the first and the last, which is quick."""
    if not path.is_file():
        return "is missing"
    count, first, last = -1, b"", b""
    with path.open("rb", _BLOCK) as file:
        for line in file:
            if not line.isspace() and not line.startswith(b'{"end"'):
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

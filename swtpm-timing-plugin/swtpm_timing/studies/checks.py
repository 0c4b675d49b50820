"""The verdicts of a CI gate, and the JUnit XML that carries them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing._support import outfile
from swtpm_timing.studies import evidence
from swtpm_timing.studies.results import STOCK, Results

Verdict = Literal["passed", "failed", "skipped"]

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Check:
    """`subject` is a workload on a profile, `name` what was checked, `detail` what was found."""

    subject: str
    name: str
    verdict: Verdict
    detail: str


def completeness(results: Results) -> list[Check]:
    """Fail for each cell that is unfinished or not whole: what was not seen must not pass."""
    checks = [
        Check(
            f"{cell.workload} on {cell.profile or STOCK}",
            f"repeat {cell.repeat} finishes",
            "failed",
            results.failures.get(cell.id, "it has not run"),
        )
        for cell in results.unfinished
    ]
    checks += [
        Check(
            f"{cell.workload} on {cell.profile}",
            f"repeat {cell.repeat} is whole",
            "failed",
            problem,
        )
        for run in results.finished
        if (cell := run.cell).profile and (problem := evidence.problem_with(run))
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

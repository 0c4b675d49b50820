"""`study`: the commands that run studies, report on them and compare them."""

import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TextIO

import click

from swtpm_timing._support import outfile
from swtpm_timing._support.messages import paragraph, printable
from swtpm_timing.cli import output
from swtpm_timing.errors import Error, InputError
from swtpm_timing.studies import checks, comparison, definition, execution, hosts, reports, store
from swtpm_timing.studies.checks import Check
from swtpm_timing.studies.comparison import Comparison
from swtpm_timing.studies.reports import text
from swtpm_timing.studies.results import Cell, Results
from swtpm_timing.studies.store import Store

_FORMATS = ("table", "json", "csv", "csv-commands", "markdown", "html")
_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".htm": "html"}


_MAX_SHOWN = 10

_junit_option = click.option(
    "--junit",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write each check to this file, as JUnit XML.",
)


@click.command("report")
@click.argument(
    "sources", metavar="RESULTS|TRACE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="csv has a row for each phase, csv-commands for each command in it."
    "  [default: as the output's suffix says, or else table]",
)
@click.option(
    "-o",
    "--output",
    "target",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write to this file.  [default: standard output]",
)
@output.json_option
def report_command(
    sources: tuple[Path, ...], form: str | None, target: Path | None, as_json: bool
) -> None:
    """Report on the folder that `study run` made, or on traces or a folder of them."""
    if as_json and form not in (None, "json"):
        raise InputError(f"--json and --format {form} contradict each other")
    if target and target.exists() and any(one.exists() and target.samefile(one) for one in sources):
        raise InputError(f"{target} is the input: choose another file for the report")
    suffix = target.suffix.lower() if target else ""
    form = "json" if as_json else form or _BY_SUFFIX.get(suffix, "table")
    results = store.load(*sources)
    with outfile.replacing(target) if target else nullcontext(sys.stdout) as file:
        _write(file, results, form)


def _write(file: TextIO, results: Results, form: str) -> None:
    if form == "csv":
        text.write_phases(file, results)
    elif form == "csv-commands":
        text.write_commands(file, results)
    elif form == "json":
        file.write(json.dumps(reports.build(results).as_json(), indent=2, allow_nan=False) + "\n")
    elif form == "html":
        from swtpm_timing.studies.reports import page  # matplotlib is slow to load

        file.write(page.render(reports.build(results)))
    else:
        style = text.Markdown() if form == "markdown" else text.Terminal()
        file.write(text.render(reports.build(results), style))


@click.group("study", commands=[report_command])
def study_group() -> None:
    """Run software on many chips, report on it, and gate CI."""


@study_group.command("run")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the results.  [default: FILE, with .results for .toml]",
)
@click.option(
    "-i",
    "--inventory",
    type=click.Path(exists=True, path_type=Path),
    help="Run the cells on the hosts of this Ansible inventory, and none here.",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 64),
    default=1,
    help="Run this many cells at once, here. The charges stay the same.",
)
@click.option("--again", is_flag=True, help="Run every cell, also those that could be reused.")
@click.option("--cell", "cell_id", metavar="ID", help="Run only this cell, even if it is finished.")
@click.option(
    "--shell", is_flag=True, help="With --cell: open a shell where its command would run."
)
@click.option("--dry-run", is_flag=True, help="Check FILE and list its cells; run nothing.")
@_junit_option
@output.json_option
def run_command(
    file: Path,
    folder: Path | None,
    inventory: Path | None,
    jobs: int,
    again: bool,
    cell_id: str | None,
    shell: bool,
    dry_run: bool,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Run the study in FILE, or what is left of it, and report.

    Ends with status 1 if a cell fails or a budget is broken.
    """
    study = definition.load(file)
    folder = folder or file.with_suffix(".results")
    study.require_outside(folder)
    if dry_run:
        _list(study, Store(folder), as_json)
        return
    if inventory and jobs > 1:
        raise InputError("--jobs is for this host: to give another two jobs, list it twice")
    if shell and not cell_id:
        raise InputError("--shell needs --cell; --dry-run lists the cells")
    if cell_id and shell:
        with execution.ThisProcess(study, Store(folder), output.progress) as worker:
            raise SystemExit(worker.shell(study.cell(cell_id)))
    if cell_id:
        _run_alone(study, study.cell(cell_id), folder)
        return
    others = hosts.read(inventory) if inventory else None
    with store.opened(folder, study.manifest, study.own_profiles, study.path) as results:
        execution.run(study, results, output.progress, again=again, jobs=jobs, inventory=others)
        from swtpm_timing.studies.reports import page  # matplotlib is slow to load

        made = reports.build(results.results())
        with outfile.replacing(folder / "report.html", private=True) as html:
            html.write(page.render(made))
    if as_json:
        output.print_json(made.as_json())
    else:
        click.echo(text.render(made, text.Terminal(), brief=True))
    output.progress(f"The whole report is in {folder / 'report.html'}")
    _conclude(made.name, made.checks, junit)


def _run_alone(study: definition.Study, cell: Cell, folder: Path) -> None:
    with store.opened(folder, study.manifest, study.own_profiles, study.path) as results:
        with execution.ThisProcess(study, results, output.progress) as worker:
            worker.run(cell)
        if failure := results.failure_of(cell):
            raise Error(f"{cell}: {failure}")
    output.progress(f"{cell}: done, in {results.place_of(cell)}")


def _list(study: definition.Study, results: store.Store, as_json: bool) -> None:
    rows = [
        {"id": cell.id, "cell": str(cell), "finished": results.has(cell)}
        for cell in study.manifest.cells
    ]
    if as_json:
        output.print_json(rows)
    else:
        table = [(row["id"], row["cell"], "yes" if row["finished"] else "no") for row in rows]
        output.print_table(("id", "cell", "finished"), table)


@study_group.command("cell", hidden=True)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("cell_id", metavar="ID")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def cell_command(file: Path, cell_id: str, folder: Path) -> None:
    """Run one cell, and zip its folder into FOLDER/answer. For `study run --inventory`."""
    study = definition.load(file)
    if cell_id not in study.plans:
        raise InputError(
            "this host reads the study differently: give it the same release of swtpm-timing and"
            " the same profiles"
        )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        results, cell = Store(Path(scratch)), study.cell(cell_id)
        with execution.ThisProcess(study, results, output.progress) as worker:
            worker.run(cell)
        made = results.place_of(cell, "" if results.has(cell) else ".failed")
        Path(shutil.make_archive(f"{scratch}/cell", "zip", made)).replace(folder / "answer")


@study_group.command("fingerprints", hidden=True)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("ids")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def fingerprints_command(file: Path, ids: str, folder: Path) -> None:
    """Write the fingerprints of some cells into FOLDER/answer. For `study run --inventory`."""
    study = definition.load(file)
    with execution.ThisProcess(study, Store(folder), output.progress) as worker:
        found = worker.fingerprints([study.cell(one) for one in ids.split(",")])
    (folder / "answer").write_text("\n".join(filter(None, found)))


@study_group.command("compare")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@_junit_option
@output.json_option
def compare_command(old: Path, new: Path, junit: Path | None, as_json: bool) -> None:
    """Compare two runs by their commands' counts and mean times.

    Each is a folder of results, a trace, or a folder of traces. Ends with status 1 if NEW is worse
    than OLD, breaks a budget or is not finished.
    """
    before, after = store.load(old), store.load(new)
    found = comparison.compare(before, after)
    if as_json:
        output.print_json({"format": comparison.FORMAT, **asdict(found)})
    else:
        _print(found)
    _conclude(after.manifest.name, found.checks, junit)


def _print(found: Comparison) -> None:
    passed = sum(check.verdict == "passed" for check in found.checks)
    click.echo(f"{passed} of {len(found.checks)} checks passed.")
    for subject, changes in groupby(found.changes, lambda change: change.subject):
        click.echo(f"\n{paragraph(subject)}\n")
        output.print_table(
            ("command", "old calls", "new calls", "old ms", "new ms", "change ms", ""),
            [
                (
                    change.command or "all",
                    *(_whole(change.old_count), _whole(change.new_count)),
                    *(change.old_charged_ms, change.new_charged_ms),
                    change.new_charged_ms - change.old_charged_ms,
                    "REGRESSION" if change.regression else "",
                )
                for change in changes
            ],
        )
        for growth in found.phases:
            if growth.subject == subject:
                click.echo(paragraph(f"Grew {growth}"))
    if found.packages:
        click.echo()
        rows = [(name, *versions) for name, versions in found.packages.items()]
        output.print_table(("package that differs", "old", "new"), rows)
    for check in found.checks:
        if check.verdict == "skipped":
            output.warn(printable(f"{check.subject} was not compared: {check.detail}"))


def _whole(count: float) -> float:
    return int(count) if count.is_integer() else count


def _conclude(name: str, verdicts: Sequence[Check], junit: Path | None) -> None:
    """Write the JUnit file, and then end with status 1 if a check failed."""
    if junit:
        checks.write_junit(junit, name, verdicts)
    if failed := checks.failed(verdicts):
        lines = [f"{len(failed)} of {len(verdicts)} checks failed"]
        for check in failed[:_MAX_SHOWN]:
            line = f"{check.subject}: {check.name}: {check.detail}".partition("\n")[0]
            lines.append(paragraph(line, "- "))
        raise Error("\n".join(lines))

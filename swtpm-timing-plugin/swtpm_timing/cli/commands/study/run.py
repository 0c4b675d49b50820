from pathlib import Path

import click

from swtpm_timing._support import outfile
from swtpm_timing.cli import gate, output
from swtpm_timing.errors import Error, InputError
from swtpm_timing.studies import definition, execution, hosts, jobs, store
from swtpm_timing.studies.reports import report, text
from swtpm_timing.studies.results import Cell


@click.command("run")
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
    "at_once",
    type=click.IntRange(1, 64),
    default=1,
    help="Run this many cells at once, here. The charges stay the same.",
)
@click.option("--again", is_flag=True, help="Run the finished cells again, too.")
@click.option("--cell", "cell_id", metavar="ID", help="Run only this cell, even if it is finished.")
@click.option(
    "--shell", is_flag=True, help="With --cell: open a shell where its command would run."
)
@click.option("--dry-run", is_flag=True, help="Check FILE and list its cells; run nothing.")
@gate.junit_option
@output.json_option
def command(
    file: Path,
    folder: Path | None,
    inventory: Path | None,
    at_once: int,
    again: bool,
    cell_id: str | None,
    shell: bool,
    dry_run: bool,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Run the study in FILE, or what is left of it, and report. VMs need root.

    Ends with status 1 if a cell fails or a budget is broken.
    """
    study = definition.load(file)
    folder = folder or file.with_suffix(".results")
    study.require_outside(folder)
    if dry_run:
        _list(study, store.Store(folder), as_json)
        return
    if inventory and at_once > 1:
        raise InputError("--jobs is for this host: to give another two jobs, list it twice")
    if shell and not cell_id:
        raise InputError("--shell needs --cell; --dry-run lists the cells")
    if cell_id and shell:
        raise SystemExit(execution.shell(study, study.cell(cell_id), output.progress))
    if cell_id:
        _run_alone(study, study.cell(cell_id), folder)
        return
    others = hosts.read(inventory) if inventory else None
    with store.opened(folder, study.manifest, study.own_profiles) as results:
        for cell in study.manifest.cells if again else ():
            results.forget(cell)
        if others:
            hosts.run(study, results, others, output.progress)
        elif at_once > 1:
            jobs.run(study, results, at_once, output.progress)
        else:
            execution.run(study, results, output.progress)
        from swtpm_timing.studies.reports import page  # matplotlib is slow to load

        made = report.build(results.results())
        with outfile.replacing(folder / "report.html") as html:
            html.write(page.render(made))
    if as_json:
        output.print_json(made.as_json())
    else:
        click.echo(text.render(made, text.Terminal(), brief=True))
    output.progress(f"The whole report is in {folder / 'report.html'}")
    gate.conclude(made.name, made.checks, junit)


def _run_alone(study: definition.Study, cell: Cell, folder: Path) -> None:
    with store.opened(folder, study.manifest, study.own_profiles) as results:
        results.forget(cell)
        execution.run_one(study, cell, results, output.progress)
        if not results.has(cell):
            raise Error(f"{cell}: {results.failure_of(cell)}")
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

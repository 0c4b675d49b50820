from pathlib import Path

import click

from swtpm_timing._support import outfile
from swtpm_timing.cli import gate, output
from swtpm_timing.studies import definition, execution, hosts, store
from swtpm_timing.studies.reports import report, text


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
@click.option("--again", is_flag=True, help="Run the finished cells again, too.")
@click.option("--dry-run", is_flag=True, help="Check FILE and list its cells; run nothing.")
@gate.junit_option
@output.json_option
def command(
    file: Path,
    folder: Path | None,
    inventory: Path | None,
    again: bool,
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
    others = hosts.read(inventory) if inventory else None
    with store.opened(folder, study.manifest, study.own_profiles) as results:
        for cell in study.manifest.cells if again else ():
            results.forget(cell)
        if others:
            hosts.run(study, results, others, output.progress)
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

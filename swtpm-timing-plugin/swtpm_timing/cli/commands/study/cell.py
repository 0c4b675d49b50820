import shutil
import tempfile
from pathlib import Path

import click

from swtpm_timing.cli import output
from swtpm_timing.errors import InputError
from swtpm_timing.studies import definition, execution
from swtpm_timing.studies.store import Store


@click.command("cell", hidden=True)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("cell_id", metavar="ID")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def command(file: Path, cell_id: str, folder: Path) -> None:
    """Run one cell into FOLDER/cell.zip. `study run --inventory` calls this on each host."""
    study = definition.load(file)
    cell = next((one for one in study.manifest.cells if one.id == cell_id), None)
    if cell is None:
        raise InputError(
            "this host reads the study differently: give it the same release of swtpm-timing and"
            " the same profiles"
        )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        results = Store(Path(scratch))
        execution.run_one(study, cell, results, output.progress)
        made = results.place_of(cell, "" if results.has(cell) else ".failed")
        shutil.make_archive(str(folder / "cell"), "zip", made)

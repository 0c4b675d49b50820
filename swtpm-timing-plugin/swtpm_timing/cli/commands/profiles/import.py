from pathlib import Path

import click

from swtpm_timing.cli.profile_output import profile_output
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import algtest
from swtpm_timing.measuring.algtest.importing import imported
from swtpm_timing.profiles import output_file, toml_writer


@click.command("import")
@click.argument("source", type=click.Path(path_type=Path))
@profile_output
def command(source: Path, output: Path, force: bool) -> None:
    """Make a profile from the results of tpm2-algtest, or of wolfTPM's benchmark.

    SOURCE is a run's folder, its detail folder, its performance.yaml, or the CSV in the
    performance folder of an older run. Only detail/ says how the times vary. It may also be a file
    of what wolfTPM's examples/bench printed.
    """
    run = algtest.read(source)
    if output.exists() and output.samefile(source):
        raise InputError(f"{output}: this is the source; choose another name for the profile")
    with output_file.reserved(output, replace=force) as write:
        result = imported(run, output.stem)
        write(toml_writer.dumps(result.profile))
    click.echo(f"{output}: {run.chip}, from {len(result.used)} tests")
    if run.failed:
        click.echo(f"Left out {len(run.failed)} that never succeeded on the chip")
    if result.unused:
        click.echo(f"Left out {len(result.unused)} whose algorithms libtpms lacks")

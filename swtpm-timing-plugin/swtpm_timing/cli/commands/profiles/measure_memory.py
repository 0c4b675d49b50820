from pathlib import Path

import click

from swtpm_timing.cli.output import progress
from swtpm_timing.measuring import memory


@click.command("measure-memory")
@click.argument("clone", type=click.Path(exists=True, file_okay=False, path_type=Path))
def command(clone: Path) -> None:
    """Measure ML-DSA's memory with Valgrind, and write it into the profiles of a CLONE."""
    memory.write(memory.measure(), clone)
    progress(f"Wrote {memory.RECORDED}, and {', '.join(memory.PROFILES.values())}")

from pathlib import Path

import click

from swtpm_timing.cli.output import progress
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import metered_work
from swtpm_timing.measuring.fitting import zaurus
from swtpm_timing.measuring.fitting.library import Library


@click.command("regenerate")
@click.argument("clone", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
def command(clone: Path) -> None:
    """Regenerate the fitted profiles, in a clone of the project.

    It reads CLONE/measurements and writes CLONE/profiles; `./run setup` then installs them.
    """
    measurements, profiles = clone / "measurements", clone / "profiles"
    if not (measurements / "chips.toml").is_file():
        raise InputError(f"{measurements}/chips.toml is missing; name a clone of swtpm-timing")
    progress("Metering each test on a swtpm")
    library = Library.freshly_metered(measurements)
    progress(f"Fitting {len(library.chips)} chips")
    files = dict(library.files()) | zaurus.files()
    (measurements / metered_work.FILE.name).write_bytes(metered_work.dumps(library.work))
    profiles.mkdir(exist_ok=True)
    for name, text in files.items():
        (profiles / name).write_text(text, encoding="utf-8")
    progress(f"Wrote {len(files)} profiles into {profiles}")

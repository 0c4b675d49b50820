import json
import re
from dataclasses import asdict
from pathlib import Path

import click
import msgspec

from swtpm_timing.cli.output import progress
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import metered_work
from swtpm_timing.measuring.fitting import field, zaurus
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.papers.reproduce import field as validation
from swtpm_timing.traces import ranges


@click.command("regenerate")
@click.argument("clone", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--ranges", "with_ranges", is_flag=True, help="Work out the ranges' widths anew, too."
)
def command(clone: Path, with_ranges: bool) -> None:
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
    (measurements / field.FACTORS_FILE).write_text(
        json.dumps(asdict(library.factors), indent=2) + "\n"
    )
    if with_ranges:
        progress("Predicting what was left out, for the widths of the ranges")
        text = msgspec.json.format(msgspec.json.encode(validation.tables(library))).decode()
        compact = re.sub(r"\[\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2]", text)
        (measurements / ranges.FILE.name).write_text(compact + "\n")
    profiles.mkdir(exist_ok=True)
    for name, text in files.items():
        (profiles / name).write_text(text, encoding="utf-8")
    progress(f"Wrote {len(files)} profiles into {profiles}")

"""The commands of `./run profiles`."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import click
import msgspec

from swtpm_timing.cli.output import progress
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.fitting.field import FACTORS_FILE, Field
from swtpm_timing.measuring.fitting.library import Library, read_chips
from swtpm_timing.measuring.workloads import CATALOGUE, metered
from swtpm_timing.papers import post_quantum_tables
from swtpm_timing.profiles import toml_writer
from swtpm_timing.traces import ranges
from tools.shipped_profiles import memory_tables, personas, range_widths, zaurus_fit

_COMMENT = "Made by `./run profiles regenerate`. To change a cost, extend this profile."

_folder_argument = click.argument(
    "folder", default="profiles", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group()
def program() -> None:
    """Make the shipped profiles again. `./run setup` then installs them."""


@program.command()
@_folder_argument
@click.option("--ranges", "with_ranges", is_flag=True, help="Also work out the ranges' widths.")
def regenerate(folder: Path, with_ranges: bool) -> None:
    """Fit the profiles in FOLDER to FOLDER/measurements."""
    measurements = folder / "measurements"
    if not (measurements / "chips.toml").is_file():
        raise InputError(f"{measurements}/chips.toml is missing; name a clone's profiles folder")
    progress("Metering each test on a swtpm")
    library = _freshly_metered(measurements)
    progress(f"Fitting {len(library.chips)} chips")
    files = dict(_files(library, measurements)) | zaurus_fit.files()
    (measurements / workloads.WORK_FILE.name).write_bytes(workloads.encode_work(library.work))
    (measurements / FACTORS_FILE).write_text(json.dumps(asdict(library.factors), indent=2) + "\n")
    if with_ranges:
        progress("Predicting what was left out, for the widths of the ranges")
        text = msgspec.json.format(msgspec.json.encode(range_widths.tables(library))).decode()
        compact = re.sub(r"\[\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2]", text)
        (measurements / ranges.FILE.name).write_text(compact + "\n")
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    progress(f"Wrote {len(files)} profiles into {folder}")


@program.command("measure-memory")
@_folder_argument
def measure_memory(folder: Path) -> None:
    """Measure ML-DSA's memory with Valgrind, for the profiles in FOLDER."""
    memory_tables.write(post_quantum_tables.measure_memory(), folder)
    names = ", ".join(memory_tables.PROFILES.values())
    progress(f"Wrote {post_quantum_tables.RECORDED.name}, and {names}")


def _freshly_metered(measurements: Path) -> Library:
    """Read the measurements, and run their tests on a swtpm."""
    chips = read_chips(measurements)
    rows = [row for chip in chips.values() for row in chip.rows]
    tests = {test for row in rows for test in (row.test, *row.beside)}
    return Library(chips, metered(sorted(tests.union(CATALOGUE))), Field.read(measurements))


def _files(library: Library, measurements: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each profile's file, and of each alias's."""
    facts = personas.Facts(measurements)
    for chip in library.chips.values():
        profile = replace(library.profile(chip), persona=facts.persona_of(chip))
        yield f"{chip.name}.toml", toml_writer.dumps(profile, _COMMENT)
        for name in chip.aliases:
            description = f"A short name, fixed for ever, for {chip.name}"
            alias = replace(profile, name=name, parent=profile, description=description)
            yield f"{name}.toml", toml_writer.dumps(alias)

"""`run`: becomes a timed swtpm."""

import os
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles
from swtpm_timing._support import system
from swtpm_timing._support.system import past_wrapper
from swtpm_timing.cli.option_flags import extension_flag, fault_flag, option_flags, profile_flag
from swtpm_timing.faults import Fault
from swtpm_timing.launch import preloading
from swtpm_timing.launch.settings import Settings


@click.command("run", context_settings={"allow_interspersed_args": False})
@profile_flag("NAME|FILE", "The chip to emulate.", required=True)
@option_flags()
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Write a line for each command to this file, replacing an earlier trace.",
)
@fault_flag
@extension_flag("NAME|FILE")
@click.argument("swtpm", nargs=-1, required=True, metavar="-- swtpm socket ...")
def run_command(
    profile: str,
    given: dict[str, Any],
    trace: Path | None,
    faults: tuple[Fault, ...],
    extensions: tuple[str, ...],
    swtpm: tuple[str, ...],
) -> None:
    """Run swtpm with a chip's timing. It keeps its pid, arguments and exit status."""
    settings = Settings(profile, faults=faults, extensions=extensions).with_options(given)
    chip = profiles.load(profile)
    if swtpm[0] == "swtpm":
        system.require(system.TPM)
    program = past_wrapper(swtpm[0])
    line = [program, *swtpm[1:]]
    environment = preloading.for_swtpm(chip, settings, line, None, trace)
    if trace:
        preloading.check_trace(trace)
    os.execvpe(program, swtpm, environment)

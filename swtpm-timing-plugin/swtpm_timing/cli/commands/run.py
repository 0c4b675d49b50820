import marshal
import os
import sys
import time
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles
from swtpm_timing._support import file_cache, requirements
from swtpm_timing._support.stock import past_wrapper
from swtpm_timing.cli.option_flags import extension_flag, fault_flag, option_flags, profile_flag
from swtpm_timing.faults import Fault
from swtpm_timing.plugin import launch, preloading, relaunch
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import store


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
def command(
    profile: str,
    given: dict[str, Any],
    trace: Path | None,
    faults: tuple[Fault, ...],
    extensions: tuple[str, ...],
    swtpm: tuple[str, ...],
) -> None:
    """Run swtpm with a chip's timing. It keeps its pid, arguments and exit status."""
    settings = Settings(profile, faults=faults, extensions=extensions).with_options(given)
    began_ns = time.time_ns()
    chip = profiles.load(profile)
    if swtpm[0] == "swtpm":
        requirements.require(requirements.TPM)
    program = past_wrapper(swtpm[0])
    line = [program, *swtpm[1:]]
    environment = launch.environment(chip, settings, line, relaunch.in_memory, trace)
    if trace:
        relaunch.make_empty(str(trace))
    key, its_trace, its_command = relaunch.split(sys.argv[2:]) or ("", None, [])
    is_plain = its_command == [*swtpm] and (its_trace and Path(its_trace)) == trace
    # Extensions are loaded at every start, so that a broken one stops it.
    if is_plain and not extensions and not store.is_file_name(profile):
        compiled = Path(environment["SWTPM_TIMING_TABLE"]).read_text("utf-8")
        cached = marshal.dumps((program, preloading.loader_variables(), compiled))
        file_cache.put(file_cache.users_folder(), key, cached, store.inputs_of(chip), began_ns)
    os.execvpe(program, swtpm, environment)

import os
from pathlib import Path

import click

from swtpm_timing import profiles
from swtpm_timing._support import requirements
from swtpm_timing._support.stock import past_wrapper
from swtpm_timing.cli import completion
from swtpm_timing.cli.timing_options import fault_option, timing_options
from swtpm_timing.errors import InputError
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler, extension_files, preloading
from swtpm_timing.plugin.swtpm_arguments import runs_as


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--profile",
    required=True,
    metavar="NAME|FILE",
    help="The chip to take after.",
    shell_complete=completion.profiles,
)
@timing_options
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Write a line for each command to this file, replacing an earlier trace.",
)
@click.option(
    "--trace-mib",
    type=click.IntRange(1, 1 << 30),
    default=compiler.TRACE_MIB,
    show_default=True,
    help="End the trace at this size.",
)
@fault_option
@click.option(
    "--extension",
    "extensions",
    multiple=True,
    metavar="NAME|FILE",
    help="Add the commands of a what-if extension.",
    shell_complete=completion.extensions,
)
@click.argument("swtpm", nargs=-1, required=True, metavar="-- swtpm socket ...")
def command(
    profile: str,
    options: Options,
    trace: Path | None,
    trace_mib: int,
    faults: tuple[Fault, ...],
    extensions: tuple[str, ...],
    swtpm: tuple[str, ...],
) -> None:
    """Become a timed swtpm, with the same pid, arguments and exit status."""
    chip = profiles.load(profile)
    tpm_version = "2.0" if "--tpm2" in swtpm else "1.2"
    compiled = compiler.compile_settings(
        chip, options, faults, tpm_version=tpm_version, trace_mib=trace_mib
    )
    manifest = None
    if extensions:
        manifest = _in_memory(extension_files.manifest(extensions, tpm_version, runs_as(swtpm)))
    if swtpm[0] == "swtpm":
        requirements.require(requirements.TPM)
    program = past_wrapper(swtpm[0])
    preloading.probe(program)
    if trace:
        _make_empty(trace)
    os.execvpe(program, swtpm, preloading.environment(_in_memory(compiled), trace, manifest))


def _in_memory(text: str) -> Path:
    """Return a file that leaves nothing to clean up once this process is swtpm."""
    path = Path(f"/proc/self/fd/{os.memfd_create('swtpm-timing', flags=0)}")
    path.write_text(text)
    return path


def _make_empty(trace: Path) -> None:
    try:
        if trace.is_file():
            with trace.open("r+b") as file:
                if not b'{"format":'.startswith(file.read(10)):
                    raise InputError(f"{trace} exists and is no trace; remove it, or name another")
                os.fchmod(file.fileno(), 0o600)
                file.truncate(0)
        else:
            trace.touch(0o600)
    except OSError as error:
        raise InputError(f"cannot write the trace {trace}: {error.strerror}") from None

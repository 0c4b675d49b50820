import os
import shutil
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support import lifetime
from swtpm_timing.cli.option_flags import extension_flag, fault_flag, option_flags, profile_flag
from swtpm_timing.cli.output import warn
from swtpm_timing.cli.summary_output import print_summary
from swtpm_timing.errors import Error, InputError
from swtpm_timing.faults import Fault
from swtpm_timing.plugin import relaunch
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.plugin.shim import Shim
from swtpm_timing.scenarios import phase_marks
from swtpm_timing.tpm.provided import ProvidedTpm

_FOLDER = click.Path(file_okay=False, path_type=Path)
_NOT_FOUND, _CANNOT_RUN = 127, 126
_NONE_TIMED = (
    "no TPM was timed. Perhaps the program starts no swtpm (--tpm gives it a TPM), names swtpm by"
    " its whole path, sets PATH anew, or has a daemon such as libvirtd start it (see `attach`)"
)
_NONE_SENT = (
    "the program sent its TPM no command. One that opens /dev/tpmrm0 itself, and not through"
    " tpm2-tss, needs a VM"
)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@profile_flag("NAME|FILE", "The chip to emulate.", required=True)
@click.option("--tpm", is_flag=True, help="Also give the program a TPM 2.0, as /dev/tpmrm0 would.")
@click.option(
    "--state", type=_FOLDER, help="With --tpm: keep that TPM in this folder between runs."
)
@click.option("--trace-dir", type=_FOLDER, help="Add a trace for each TPM to this folder.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Copy the first TPM's trace to this file at the end.",
)
@option_flags()
@fault_flag
@extension_flag("NAME|FILE")
@click.argument("program", nargs=-1, required=True, metavar="-- PROGRAM...")
def command(
    profile: str,
    tpm: bool,
    state: Path | None,
    trace_dir: Path | None,
    trace: Path | None,
    given: dict[str, Any],
    faults: tuple[Fault, ...],
    extensions: tuple[str, ...],
    program: tuple[str, ...],
) -> None:
    """Run a program, and time every swtpm that it starts. Needs neither root nor a VM.

    The status is the program's, or 1 if that was 0 and no TPM was timed. Where the time went is
    printed on standard error.
    """
    settings = Settings(profile, faults=faults, extensions=extensions).with_options(given)
    chip = profiles.load(profile)
    if state and not tpm:
        raise InputError("--state is for the TPM that --tpm gives")
    if tpm and chip.tpm_version == "1.2":
        raise InputError(f"--tpm gives a TPM 2.0, and {chip.name} is a TPM 1.2")
    with lifetime.scratch_folder() as folder:
        shim = Shim.made(folder, chip, settings, trace_dir or folder / "own-traces")
        _prepare(shim.trace_folder, trace)
        phase_marks.install(folder / "bin")
        environment = os.environ | {"PATH": shim.path}
        with ExitStack() as stack:
            provided = None
            if tpm:
                (folder / "tpm").mkdir()
                stack.callback(shim.traces)  # removes the trace of a TPM that did not start
                provided = ProvidedTpm(folder / "tpm", chip, settings, shim.new_trace(), state)
                environment |= stack.enter_context(provided).variables()
            status = _run(program, environment)
            if provided and state:
                provided.shut_down()
            elif provided and status == 0:
                provided.settle()
        is_timed = _conclude(shim, chip, trace, is_provided=tpm)
    lifetime.exit_as(status or int(not is_timed))


def _prepare(trace_folder: Path, trace: Path | None) -> None:
    trace_folder.mkdir(parents=True, exist_ok=True)
    if not os.access(trace_folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write traces into {trace_folder}")
    if any(trace_folder.glob("*.jsonl")):
        warn(f"{trace_folder} holds earlier traces; they stay, and are left out of this summary")
    if trace:
        relaunch.make_empty(str(trace))


def _run(program: tuple[str, ...], environment: dict[str, str]) -> int:
    try:
        return lifetime.run_in_our_place(program, environment)
    except OSError as error:
        click.echo(f"swtpm-timing: cannot run {program[0]}: {error.strerror}", err=True)
        raise SystemExit(
            _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        ) from None


def _conclude(shim: Shim, chip: profiles.Profile, copy: Path | None, *, is_provided: bool) -> bool:
    """Say where the time went, and return whether any TPM was timed."""
    files = shim.traces()
    if copy and files:
        with files[0].open("rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    # Whatever becomes of the summary, the status stays the program's.
    with suppress(OSError), redirect_stdout(sys.stderr):
        for version, count in Counter(shim.untimed_versions()).items():
            warn(
                f"{count} swtpm ran at its own speed, since the settings are not for TPM {version}"
            )
        if copy and files[1:]:
            warn(f"{copy} is of the first of {len(files)} TPMs; --trace-dir keeps them all")
        if not files:
            click.echo(f"swtpm-timing: {_NONE_TIMED}")
            return False
        try:
            click.echo()
            summary = print_summary(traces.read_all(files), chip)
        except Error as error:
            warn(str(error))
            return True
        own = {"TPM2_Startup", "TPM2_Shutdown"}
        if is_provided and {row.command for row in summary.commands} <= own:
            warn(_NONE_SENT)
    return bool(files)

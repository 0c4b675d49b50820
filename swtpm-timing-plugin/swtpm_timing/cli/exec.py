"""`exec`: runs a program, and says where the time of its TPM went."""

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from swtpm_timing import profiles, traces
from swtpm_timing._support import lifetime, outfile
from swtpm_timing._support.messages import paragraph
from swtpm_timing.cli import completion
from swtpm_timing.cli.option_flags import extension_flag, fault_flag, option_flags
from swtpm_timing.cli.output import warn
from swtpm_timing.cli.summary_output import Overview, print_chips, print_phases
from swtpm_timing.errors import Error, InputError
from swtpm_timing.faults import Fault
from swtpm_timing.launch import compiler, phase_marks, preloading
from swtpm_timing.launch.settings import Settings
from swtpm_timing.launch.shim import IDLE_SECONDS, Shim
from swtpm_timing.machine import Machine

_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
_NOT_FOUND, _CANNOT_RUN = 127, 126
_NONE_TIMED = (
    "no TPM was timed. Perhaps the program starts no swtpm (--tpm gives it a TPM), names swtpm by"
    " its whole path, sets PATH anew, or has a daemon such as libvirtd start it (see `attach`)"
)
_NONE_SENT = "the program sent its TPM no command"
_STILL_RUNS = (
    "a swtpm that the program started is still running, so this summary may lack commands. exec"
    f" waits until it has had none for {IDLE_SECONDS} s: have the program stop it, or wait for it"
)


@dataclass
class _Ran:
    """One run of the program. `problem` is why it must fail even if the program did not."""

    chip: profiles.Profile
    status: int
    problem: str | None
    overview: Overview | None

    @property
    def title(self) -> str:
        """A run that ended early must not look like a fast chip's."""
        return self.chip.name + " (failed)" * bool(self.status or self.problem)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option(
    "--profile",
    "names",
    multiple=True,
    required=True,
    metavar="NAME|FILE",
    help="The chip to emulate. Repeat it to run the program once on each.",
    shell_complete=completion.profiles,
)
@click.option("--tpm", is_flag=True, help="Also give the program the TPM of a booted machine.")
@click.option("--blank", is_flag=True, help="With --tpm: one that no firmware has touched.")
@click.option(
    "--state", type=_FOLDER, help="With --tpm: keep that TPM in this folder between runs."
)
@click.option("--trace-dir", type=_FOLDER, help="Add a trace for each TPM to this folder.")
@click.option("--trace", type=_FILE, help="Copy the first TPM's trace to this file at the end.")
@click.option("--json", "json_file", type=_FILE, help="Write the summary to this file, as JSON.")
@option_flags()
@fault_flag
@extension_flag("NAME|FILE")
@click.argument("program", nargs=-1, required=True, metavar="-- PROGRAM...")
def exec_command(
    names: tuple[str, ...],
    tpm: bool,
    blank: bool,
    state: Path | None,
    trace_dir: Path | None,
    trace: Path | None,
    json_file: Path | None,
    given: dict[str, Any],
    faults: tuple[Fault, ...],
    extensions: tuple[str, ...],
    program: tuple[str, ...],
) -> None:
    """Run a program, and time every swtpm that it starts. Needs neither root nor a VM.

    The status is the program's, or 1 if that was 0 and no TPM was timed to its end. Where the time
    went is printed on standard error.
    """
    settings = Settings(faults=faults, extensions=extensions).with_options(given)
    chips = [profiles.load(name) for name in dict.fromkeys(names)]
    if (state or blank) and not tpm:
        raise InputError("--state and --blank are for the TPM that --tpm gives")
    if chips[1:] and (state or trace):
        raise InputError("--state and --trace take one --profile; --trace-dir takes several")
    if json_file and not json_file.exists() and not os.access(json_file.resolve().parent, os.W_OK):
        raise InputError(f"cannot write {json_file}: its folder is missing or read-only")
    for chip in chips[1:]:  # so that no mistake shows only after a long run
        compiler.compile_settings(chip, settings, chip.tpm_version)
    own = replace(settings, start="blank" if blank else "machine", has_timeouts=True)
    runs = []
    for chip in chips:
        folder = trace_dir / chip.name if trace_dir and chips[1:] else trace_dir
        runs.append(_run_on(chip, settings, own if tpm else None, program, state, folder, trace))
        if runs[-1].status < 0:
            break
    # Whatever becomes of the summary, the status stays the program's.
    if json_file:
        with suppress(OSError):
            _write_json(runs, json_file, as_list=len(chips) > 1)
    with suppress(OSError), redirect_stdout(sys.stderr):
        _report(runs, as_list=len(chips) > 1)
    statuses = [one.status or int(bool(one.problem)) for one in reversed(runs)]
    lifetime.exit_as(next(filter(None, statuses), 0))


def _run_on(
    chip: profiles.Profile,
    settings: Settings,
    for_machine: Settings | None,
    program: Sequence[str],
    state: Path | None,
    trace_dir: Path | None,
    copy: Path | None,
) -> _Ran:
    with lifetime.scratch_folder() as folder:
        shim = Shim.made(folder, chip, settings, trace_dir or folder / "own-traces")
        _prepare(shim.trace_folder, copy)
        environment = os.environ | {"PATH": shim.path, "TPM_PHASE_FOLDER": str(folder)}
        with ExitStack() as stack:
            machine = None
            if for_machine:
                (tree := folder / "tpm").mkdir()
                stack.callback(shim.traces)  # removes the trace of a TPM that did not start
                stack.callback(_remove_if_unused, trace := shim.new_trace())
                version = chip.tpm_version or "2.0"
                machine = stack.enter_context(
                    Machine(tree, chip, for_machine, trace, state, version)
                )
                environment |= machine.variables
                program = machine.command(program)
            settle = machine.settle if machine else lambda: None
            with phase_marks.listening(folder, settle) as marks:
                status = run_program(program, environment)
            if status == 0:
                settle()
        has_ended = status != 0 or _wait_for_swtpms(shim)
        ran = _Ran(chip, status, None if has_ended else _STILL_RUNS, None)
        with suppress(OSError):
            for version, count in Counter(shim.untimed_versions()).items():
                warn(f"{count} swtpm ran at its own speed: the settings are not for TPM {version}")
            if files := shim.traces():
                for file in files if trace_dir else ():
                    outfile.hand_over(file)
                ran.overview = _read(files, chip, marks, copy)
                if ran.overview and not ran.overview.summary.count:
                    ran.overview, ran.problem = None, _NONE_SENT
            else:
                ran.problem = _NONE_SENT if for_machine else _NONE_TIMED
        return ran


def _prepare(trace_folder: Path, trace: Path | None) -> None:
    outfile.make_folder(trace_folder, 0o700)
    if not os.access(trace_folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write traces into {trace_folder}")
    if any(trace_folder.glob("*.jsonl")):
        warn(f"{trace_folder} holds earlier traces; they stay, and are left out of this summary")
    if trace:
        preloading.check_trace(trace)
        if trace.is_file() and not os.access(trace.resolve().parent, os.W_OK):
            raise InputError(f"cannot replace the trace {trace}: its folder is not writable")


def _remove_if_unused(trace: Path) -> None:
    with suppress(OSError):
        if trace.stat().st_size < 1 << 16 and trace.read_bytes().endswith(b'{"end":0}\n'):
            trace.unlink()


def _wait_for_swtpms(shim: Shim) -> bool:
    try:
        return shim.wait(lambda: warn("the program has ended; waiting for its swtpm to end too"))
    except KeyboardInterrupt:
        return False


def run_program(program: Sequence[str], environment: dict[str, str]) -> int:
    try:
        return lifetime.run_in_our_place(program, environment)
    except OSError as error:
        click.echo(f"swtpm-timing: cannot run {program[0]}: {error.strerror}", err=True)
        raise SystemExit(
            _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        ) from None


def save_trace(own: Path, copy: Path) -> None:
    """A failure changes neither the program's status nor the summary."""
    try:
        traces.copy(own, copy)
    except (OSError, Error) as error:
        warn(f"the trace was not saved as {copy}: {error}")


def _read(
    files: list[Path], chip: profiles.Profile, marks: list[phase_marks.Mark], copy: Path | None
) -> Overview | None:
    if copy:
        save_trace(files[0], copy)
        if files[1:]:
            warn(f"{copy} is of the first of {len(files)} TPMs; --trace-dir keeps them all")
    try:
        return Overview(traces.read_all(files), chip, marks)
    except Error as error:
        warn(str(error))
        return None


def _write_json(runs: list[_Ran], path: Path, *, as_list: bool) -> None:
    if not (documents := [one.overview.as_json() for one in runs if one.overview]):
        return
    try:
        with outfile.replacing(path, private=True) as file:
            print(json.dumps(documents if as_list else documents[0], indent=2), file=file)
    except (OSError, Error) as error:
        warn(f"the summary was not saved as {path}: {error}")


def _report(runs: list[_Ran], *, as_list: bool) -> None:
    overviews = [one.overview for one in runs if one.overview]
    if overviews:
        click.echo()
        if as_list:
            print_chips([(one.title, one.overview.summary) for one in runs if one.overview])
            print_phases(overviews)
        else:
            overviews[0].print()
    for one in runs:
        cause = one.problem or (as_list and one.status and f"the program's status is {one.status}")
        if cause:
            click.echo(paragraph(f"swtpm-timing: {f'{one.chip.name}: ' * as_list}{cause}"))

"""`record`: runs a program on this machine's own TPM, and traces it."""

import os
import sys
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path

import click

from swtpm_timing import traces
from swtpm_timing._support import lifetime
from swtpm_timing.cli.exec import run_program, save_trace
from swtpm_timing.cli.summary_output import Overview
from swtpm_timing.errors import Error, InputError
from swtpm_timing.launch import phase_marks, preloading
from swtpm_timing.machine import device_variables, supervision
from swtpm_timing.machine.linux_devices import BARE, MANAGED, Devices
from swtpm_timing.measuring import recording
from swtpm_timing.measuring.inference import Observer
from swtpm_timing.tpm import capabilities
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.device import open_device
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.traces.export import Writer


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option(
    "--device",
    type=click.Path(path_type=Path, readable=False),
    help="Send all commands to this device, or swtpm's socket.  [default: the one that is opened]",
)
@click.option(
    "--trace",
    required=True,
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Write a line for each command to this file.",
)
@click.argument("program", nargs=-1, required=True, metavar="-- PROGRAM...")
def record_command(device: Path | None, trace: Path, program: tuple[str, ...]) -> None:
    """Run a program on this machine's real TPM 2.0, and write a trace with the real times.

    The commands reach the TPM unchanged, and have their real effects. The trace holds no payload.
    """
    preloading.check_trace(trace)
    with closing(open_device(device)) as connection:
        if (chip := capabilities.identify(connection)).tpm_version != "2.0":
            raise InputError(f"this is a {chip}, and only a TPM 2.0 can be recorded")
        header = recording.header_for(capabilities.fixed_properties(Tpm2(connection)), "record")
    if cause := supervision.obstacle():
        raise Error(f"no program can be recorded here, since {cause}; see `trace import`")

    with lifetime.scratch_folder() as folder:
        own, observer = folder / "trace.jsonl", Observer()

        def opened(name: str) -> Connection:
            path = device or Path("/dev", name)
            is_managed = path.resolve().name.startswith("tpmrm")
            return recording.Observed(
                open_device(path), observer, writer.add, is_managed=is_managed
            )

        phase_marks.install(folder)
        path = os.pathsep.join([str(folder), *os.get_exec_path()])
        ours = device_variables() | {"PATH": path, "TPM_PHASE_FOLDER": str(folder)}
        with (
            own.open("w") as file,
            closing(writer := Writer(file, header)),
            Devices(folder, (BARE, MANAGED), opened) as devices,
            phase_marks.listening(folder, devices.settle) as marks,
        ):
            line = supervision.command(folder, supervision.DEVICES, program)
            status = run_program(line, os.environ | ours)
        if not observer.count:
            click.echo("swtpm-timing: the program sent the TPM no command", err=True)
            status = status or 1
        else:
            with suppress(OSError), redirect_stdout(sys.stderr):
                save_trace(own, trace)
                click.echo()
                Overview([traces.read(own)], marks=marks).print()
    lifetime.exit_as(status)

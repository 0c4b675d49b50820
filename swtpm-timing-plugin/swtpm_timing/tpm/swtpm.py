"""Runs a swtpm of one's own, timed or stock. It needs neither root nor libvirt."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swtpm_timing import traces
from swtpm_timing._support import lifetime, requirements
from swtpm_timing._support.stock import past_wrapper
from swtpm_timing.errors import Error
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.plugin import launch
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm.connection import SocketConnection

_START_SECONDS = 60
_CMD_GET_CAPABILITY = 1


@dataclass(frozen=True)
class Swtpm:
    """A swtpm that has had TPM_Startup, and the connection of its one client."""

    process: subprocess.Popen[bytes]
    folder: Path
    connection: SocketConnection

    @property
    def state(self) -> Path:
        return self.folder / "state"

    @property
    def data_socket(self) -> Path:
        return self.folder / "data"

    @property
    def control_socket(self) -> Path:
        return self.folder / "data.ctrl"

    @property
    def trace(self) -> traces.Trace:
        return traces.read(self.folder / "trace.jsonl")

    def records(self) -> list[traces.Record]:
        return list(self.trace)


@contextmanager
def started(
    tpm_version: str,
    profile: Profile | None = None,
    options: Options | None = None,
    *,
    faults: Sequence[Fault] = (),
    extensions: Sequence[str] = (),
    trace: bool = True,
    state: Path | None = None,
    arguments: Sequence[str] = (),
    in_memory: bool = False,
    **other_options: Any,
) -> Iterator[Swtpm]:
    """Run a swtpm under a profile, or a stock one, on a new state or on a copy of `state`.

    `in_memory` spares a long run the wait for the disk, to which swtpm flushes each store.
    """
    requirements.require(requirements.TPM)
    settings = Settings("", options or Options(), trace, tuple(faults), extensions=(*extensions,))
    settings = settings.with_options(other_options)
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(
            prefix="swtpm-timing-", dir="/dev/shm" if in_memory else None
        )
        folder = Path(stack.enter_context(scratch))
        if state:
            shutil.copytree(state, folder / "state")
        program, environment = [past_wrapper("swtpm")], None
        if profile:
            command = [*program, *version_flag(tpm_version), *arguments]
            trace_file = folder / "trace.jsonl" if trace else None
            store = launch.in_folder(folder)
            environment = launch.environment(profile, settings, command, store, trace_file)
        yield stack.enter_context(serving(program, tpm_version, folder, environment, arguments))


@contextmanager
def serving(
    program: Sequence[str],
    tpm_version: str,
    folder: Path,
    environment: Mapping[str, str] | None = None,
    arguments: Sequence[str] = (),
    *,
    own_session: bool = False,
    has_started: bool = False,
) -> Iterator[Swtpm]:
    """Run a command line that ends in a swtpm, with its state, sockets and log in `folder`.

    In its `own_session`, it gets no signal from the terminal, and ends with the calling thread.
    If its stored state `has_started` already, it gets no TPM_Startup.
    """
    (folder / "state").mkdir(exist_ok=True)
    command = [
        *(*program, "socket", *version_flag(tpm_version)),
        *("--tpmstate", f"dir={folder}/state"),
        *("--server", f"type=unixio,path={folder}/data"),
        *("--ctrl", f"type=unixio,path={folder}/data.ctrl"),
        *("--flags", "not-need-init" + ("" if has_started else ",startup-clear"), *arguments),
    ]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=own_session,
            preexec_fn=lifetime.end_with_parent if own_session else None,  # noqa: PLW1509
        )
    with process:
        try:
            with closing(_connect(process, folder)) as connection:
                yield Swtpm(process, folder, connection)
        finally:
            process.kill()


def version_flag(tpm_version: str) -> list[str]:
    return ["--tpm2"] if tpm_version == "2.0" else []


def _connect(process: subprocess.Popen[bytes], folder: Path) -> SocketConnection:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            # swtpm listens early, but answers only once TPM_Startup is over and in the trace.
            control(folder / "data.ctrl", _CMD_GET_CAPABILITY)
            return SocketConnection(folder / "data")
        except (FileNotFoundError, ConnectionError):
            time.sleep(0.001)
    raise Error(f"swtpm did not start: {(folder / 'log').read_text(errors='replace').strip()}")


def control(control_socket: Path, command: int) -> bytes:
    """Send a control command that has no argument, and return swtpm's answer."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(str(control_socket))
        channel.sendall(command.to_bytes(4))
        return channel.recv(8)

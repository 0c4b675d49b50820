"""Runs a swtpm of one's own, timed or stock. It needs neither root nor libvirt."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from swtpm_timing import traces
from swtpm_timing._support import lifetime, system
from swtpm_timing._support.system import past_wrapper
from swtpm_timing.errors import Error
from swtpm_timing.faults import Fault
from swtpm_timing.launch import preloading
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm.connection import SocketConnection

_START_SECONDS, _STOP_SECONDS = 60, 5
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

    def stop(self) -> None:
        _stop(self.process)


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
    settings = Settings("", options or Options(), trace, tuple(faults), tuple(extensions))
    settings = settings.with_options(other_options)
    parent = "/dev/shm" if in_memory else None
    with tempfile.TemporaryDirectory(prefix="swtpm-timing-", dir=parent) as name:
        folder = Path(name)
        if state:
            shutil.copytree(state, folder / "state")
        trace_file = folder / "trace.jsonl" if trace else None
        with in_folder(folder, tpm_version, profile, settings, trace_file, arguments) as running:
            yield running


def in_folder(
    folder: Path,
    tpm_version: str,
    profile: Profile | None,
    settings: Settings,
    trace: Path | None,
    arguments: Sequence[str] = (),
    *,
    variables: Mapping[str, str] | None = None,
) -> AbstractContextManager[Swtpm]:
    """Run a swtpm with its files in `folder`. A `Machine` gives the plugin more `variables`."""
    system.require(system.TPM)
    program, environment = [system.place_swtpm(past_wrapper("swtpm"), folder / "swtpm")], None
    if profile:
        command = [*program, *version_flag(tpm_version), *arguments]
        environment = preloading.for_swtpm(profile, settings, command, folder, trace)
        environment |= variables or {}
    return serving(program, tpm_version, folder, environment, arguments, detached=bool(variables))


@contextmanager
def serving(
    program: Sequence[str],
    tpm_version: str,
    folder: Path,
    environment: Mapping[str, str] | None = None,
    arguments: Sequence[str] = (),
    *,
    detached: bool = False,
) -> Iterator[Swtpm]:
    """Run a command line that ends in a swtpm, with its state, sockets and log in `folder`.

    A `detached` one gets no signal from the terminal. It stops in order when the calling thread
    ends, even if that was killed and `folder` is gone.
    """
    (state := folder / "state").mkdir(exist_ok=True)
    command = [
        *(*program, "socket", *version_flag(tpm_version)),
        *("--tpmstate", f"dir={'.' if detached else state},mode=0600"),
        *("--server", f"type=unixio,path={folder}/data"),
        *("--ctrl", f"type=unixio,path={folder}/data.ctrl"),
        *("--flags", "not-need-init,startup-clear", *arguments),
    ]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            command,
            env=environment,
            cwd=state if detached else None,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=detached,
            preexec_fn=partial(lifetime.end_with_parent, signal.SIGTERM) if detached else None,  # noqa: PLW1509
        )
    try:
        with closing(_connect(process, folder)) as connection:
            yield Swtpm(process, folder, connection)
    finally:
        _stop(process)


def version_flag(tpm_version: str) -> list[str]:
    return ["--tpm2"] if tpm_version == "2.0" else []


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Only a swtpm that exits by itself closes its trace."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()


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

"""Runs an application on this host, in a copy of its files, with the TPM of `exec --tpm`."""

import io
import os
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from swtpm_timing._support import lifetime
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.launch import phase_marks
from swtpm_timing.launch.settings import Settings
from swtpm_timing.machine import Machine
from swtpm_timing.profiles import Profile


class Host:
    """This host, as an `application.Place`. All that its commands start ends with `stack`."""

    def __init__(
        self, folder: Path, machine: Machine, trace: Path | None, timeout_s: float, stack: ExitStack
    ) -> None:
        self.files, self.marks = folder / "files", folder / "tpm-phase"
        self.trace, self.timeout_s = trace, timeout_s
        self._machine = machine
        self._processes = stack.enter_context(ExitStack())
        self._preexec_fn = stack.enter_context(lifetime.descendants_killed())
        path = os.pathsep.join([str(folder / "bin"), *os.get_exec_path()])
        ours = {"PATH": path, "TPM_PHASE_FOLDER": str(self.marks), "TPM_VERSION": "2.0"}
        self._environment = os.environ | machine.variables | ours

    @contextmanager
    def spawn(self, command: str) -> Iterator["subprocess.Popen[bytes]"]:
        pipe = subprocess.PIPE
        yield self._start(command, stdin=pipe, stdout=pipe, stderr=pipe)

    def prepare(self, command: str) -> None:
        """What the command leaves running goes on until the run ends, as in a guest."""
        with (self.files.parent / "prepare.log").open("w+b") as log:
            process = self._start(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                status = process.wait(self.timeout_s)
            except subprocess.TimeoutExpired:
                raise Error(f"`prepare` did not end within {self.timeout_s:g} s") from None
            if status:
                raise Error(f"`prepare` ended with status {status}\n{_tail_of(Path(log.name))}")

    def interact(self, command: str) -> int:
        """Run a shell command on this process's own streams."""
        line = self._machine.command(["env", "-C", str(self.files), "sh", "-c", command])
        return lifetime.run_in_our_place(line, self._environment, self._preexec_fn)

    def settle(self) -> None:
        self._machine.settle()

    def log_tail(self) -> str:
        return _tail_of(self.marks / "log")

    def _start(self, command: str, **streams: Any) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            self._machine.command(["sh", "-c", command]),
            cwd=self.files,
            env=self._environment,
            start_new_session=True,
            preexec_fn=self._preexec_fn,  # noqa: PLW1509
            **streams,
        )
        return self._processes.enter_context(process)


@contextmanager
def started(
    archive: bytes, prepare: str, profile: Profile | None, settings: Settings, timeout_s: float
) -> Iterator[Host]:
    """`prepare` runs first, untimed and untraced. No profile means stock swtpm."""
    with lifetime.scratch_folder() as folder, ExitStack() as stack:
        for name in ("bin", "files", "tpm"):
            (folder / name).mkdir()
        phase_marks.install(folder / "bin")
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder / "files")  # our own archive, of plain files
        trace = folder / "trace.jsonl" if profile else None
        settings = replace(settings, start="machine", has_timeouts=True)
        machine = stack.enter_context(Machine(folder / "tpm", profile, settings, trace))
        host = Host(folder, machine, trace, timeout_s, stack)
        if prepare:
            with machine.untimed():
                host.prepare(f"set -e\n{prepare}")
        yield host


def _tail_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        return tail(file.read().decode(errors="replace"))

"""Runs an application on this host, in a copy of its files, with the TPM of `exec --tpm`."""

import io
import os
import signal
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from swtpm_timing._support import lifetime
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error
from swtpm_timing.options import Options
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import Profile
from swtpm_timing.scenarios import phase_marks
from swtpm_timing.tpm.provided import ProvidedTpm


class Host:
    """As much of a `Guest` as an application needs. `files` is where its commands start."""

    def __init__(self, folder: Path, tpm: ProvidedTpm, timeout_s: float, stack: ExitStack) -> None:
        self.files, self.marks = folder / "files", folder / "tpm-phase"
        self.console = self.marks / "log"
        self.tpm, self.timeout_s = tpm, timeout_s
        self.trace: Path | None = None
        self._stack = stack
        path = os.pathsep.join([str(folder / "bin"), *os.get_exec_path()])
        ours = {"PATH": path, "TPM_PHASE_FOLDER": str(self.marks), "TPM_VERSION": "2.0"}
        self._environment = os.environ | tpm.variables() | ours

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
        return lifetime.run_in_our_place(
            ["env", "-C", str(self.files), "sh", "-c", command], self._environment
        )

    def log_tail(self) -> str:
        return _tail_of(self.console)

    def console_tail(self) -> str:
        return ""

    def _start(self, command: str, **streams: Any) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            ["sh", "-c", command],
            cwd=self.files,
            env=self._environment,
            start_new_session=True,
            preexec_fn=lifetime.end_with_parent,  # noqa: PLW1509 (it takes no lock)
            **streams,
        )
        self._stack.enter_context(process)
        self._stack.callback(_end_group, process.pid)
        return process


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
        untimed = replace(settings, options=Options(mode="account"), faults=())
        tpm = stack.enter_context(ProvidedTpm(folder / "tpm", profile, untimed, None))
        host = Host(folder, tpm, timeout_s, stack)
        if prepare:
            host.prepare(f"set -e\n{prepare}")
        host.trace = folder / "trace.jsonl" if profile else None
        tpm.resume_as(profile, settings, host.trace)
        yield host


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _tail_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        return tail(file.read().decode(errors="replace"))

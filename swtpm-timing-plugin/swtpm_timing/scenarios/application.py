"""A user's own application: files, a shell command, and phase marks.

Its files are copied into each restored guest, so editing them needs no new image and no boot.
"""

import hashlib
import io
import os
import re
import selectors
import shlex
import subprocess
import tarfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from swtpm_timing._support import outfile
from swtpm_timing._support.messages import Progress, tail
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import images, own_images
from swtpm_timing.guests.guest import Guest
from swtpm_timing.launch import phase_marks
from swtpm_timing.launch.phase_marks import MAX_MARK_BYTES, Mark
from swtpm_timing.scenarios.boot_log import Ready
from swtpm_timing.scenarios.definition import GuestPlan, Value
from swtpm_timing.scenarios.run import Phases, Run

# All applications go by one name, so that those with the same image share a saved guest.
NAME = "application"
FOLDER = "/opt/application"
MAX_PHASES = 200
MAX_KEPT_BYTES = 64 << 20
OUTPUT = "output.log"

UNPACK = f"mkdir -p {FOLDER} && cd {FOLDER} && tar -xf - || exit"

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_INSTALL = (
    "cd /usr/local/bin && cat >tpm-phase && chmod 755 tpm-phase && ln -sf tpm-phase tpm-metric"
)

# Runs the command in the background, and passes each mark to the host and its answer back.
_RELAY = """
mkdir {marks} && mkfifo -m 666 {marks}/marks {marks}/answers || exit
exec 3<>{marks}/marks 4<>{marks}/answers
cd {folder} || exit
(env {variables} sh -c {command} 3>&- 4>&-; echo "exit $?" >&3) </dev/null >{marks}/log 2>&1 &
while read -r mark <&3 && printf '%s\\n' "$mark" && read -r _; do echo >&4; done
"""


class _TimedOutError(Error):
    """The application has not ended, and its guest is still there."""


class Place(Protocol):
    """Where an application's command runs: in a guest, or on this host."""

    files: Path  # the command starts here
    marks: Path  # for the pipes of `tpm-phase`, and the command's output
    timeout_s: float

    def spawn(self, command: str) -> AbstractContextManager["subprocess.Popen[bytes]"]: ...

    def settle(self) -> None:
        """Wait until every TPM command so far is in the trace."""

    def log_tail(self) -> str:
        """Return the end of the command's output."""


class _InGuest:
    files, marks = Path(FOLDER), Path("/run/tpm-phase")

    def __init__(self, guest: Guest) -> None:
        self._guest, self.timeout_s = guest, guest.timeout_s

    def spawn(self, command: str) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        return self._guest.spawn(command)

    def settle(self) -> None:
        """A guest's kernel has finished with the TPM by the time that a program goes on."""

    def log_tail(self) -> str:
        return tail(self._guest.run(f"tail -c 8192 {self.marks}/log"))


@dataclass(frozen=True)
class Application:
    """A `runner.Software`. `archive` comes from `pack`. An `own_image` replaces the `layer`."""

    command: str
    archive: bytes
    tpm_versions: tuple[str, ...]
    guests: Mapping[str, GuestPlan]
    layer: images.Layer
    own_image: own_images.OwnImage | None
    in_vm: bool
    keeps_output: bool
    kept_files: tuple[str, ...]
    ready: Ready | None = None  # if its boot is measured
    name: str = NAME
    folder: None = None
    extensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def on_host(self) -> "Application | None":
        return None if self.in_vm else self

    @property
    def is_self_contained(self) -> bool:
        return self.in_vm

    def image(self, progress: Progress) -> images.Image:
        if self.own_image:
            return own_images.adopt(self.own_image, progress)
        return images.build(self.layer, progress)

    def values(self, given: Mapping[str, Value]) -> dict[str, Value]:
        if not all(map(_VARIABLE.fullmatch, given)):
            raise InputError("names a shell variable, so use letters, digits and _")
        return dict(given)

    def inputs(self) -> object:
        guest, layer, own = self.guests["guest"], self.layer, self.own_image
        return [
            *(self.command, hashlib.sha256(self.archive).hexdigest(), self.in_vm, self.ready),
            *(self.keeps_output, self.kept_files),
            *(guest.memory_mib, guest.kernel_arguments, guest.prepare),
            *(layer.base, layer.packages, layer.inputs, layer.playbook and layer.playbook.name),
            own and [own.disk.digest, own.settings],
        ]

    def code(self) -> Callable[[Run], None]:
        return self._run_in_guest

    def shell(self, guest: Guest, variables: str) -> int:
        self.install(guest)
        return guest.ssh.interact(f'cd {FOLDER} && exec env {variables} "${{SHELL:-sh}}"')

    def install(self, guest: Guest) -> None:
        """Give a restored guest `tpm-phase`, and the files unless `prepare` has had them."""
        if not self.guests["guest"].prepare:
            guest.run(UNPACK, self.archive)
        guest.run(_INSTALL, phase_marks.PROGRAM.read_bytes())

    def _run_in_guest(self, run: Run) -> None:
        if self.ready:
            run.boot(self.ready.kind, self.ready.value)
        if self.command:
            self.install(run.guest)
            variables = assignments(run.tpm_version, run.parameters)
            self.run_command(run, _InGuest(run.guest), variables, run.keep)

    def run_command(self, phases: Phases, place: Place, variables: str, keep: Path | None) -> None:
        relay = _RELAY.format(
            folder=shlex.quote(str(place.files)),
            marks=shlex.quote(str(place.marks)),
            variables=variables,
            command=shlex.quote(self.command),
        )
        # The relay first waits for a line, so that starting ssh is not part of any phase.
        try:
            with place.spawn(f"echo ready; read -r _\n{relay}") as process:
                self._follow(phases, place, process)
        except Error as error:
            with suppress(Error, OSError):  # The guest may be lost.
                if isinstance(error, _TimedOutError):
                    error.args = (f"{error}\n{place.log_tail()}".strip(),)
                self._keep_files(place, keep, with_output=True)
            raise
        self._keep_files(place, keep, with_output=self.keeps_output)

    def _keep_files(self, place: Place, keep: Path | None, *, with_output: bool) -> None:
        files = {OUTPUT: place.marks / "log"} if with_output else {}
        files |= {f"kept.{Path(name).name}": place.files / name for name in self.kept_files}
        for name, path in files.items():
            if keep:
                _fetch(place, path, keep / name)

    def _follow(self, phases: Phases, place: Place, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        lines = self._lines(process, place.timeout_s)
        next(lines)
        mark, seen = Mark(), Counter(span.name for span in phases.spans)
        for _ in range(MAX_PHASES):
            seen[mark.name] += 1
            name = mark.name if seen[mark.name] == 1 else f"{mark.name} ({seen[mark.name]})"
            marked = phases.baseline if mark.kind == "baseline" else phases.phase
            with marked(name, mark.operations):
                os.write(process.stdin.fileno(), b"\n")
                while (mark := Mark.parse(next(lines))).kind == "metric":
                    phases.metrics[mark.name] = mark.number
                    if len(phases.metrics) > MAX_PHASES:
                        raise Error(f"an application has at most {MAX_PHASES} metrics")
                    os.write(process.stdin.fileno(), b"\n")
                place.settle()
                if mark.kind == "exit" and mark.number:
                    status, log = f"{mark.number:g}", place.log_tail()
                    raise Error(f"`{self.command}` ended with status {status}\n{log}".strip())
            if mark.kind == "exit":
                return
        raise Error(
            f"an application has at most {MAX_PHASES} phases: mark a whole loop as one phase"
        )

    def _lines(self, process: "subprocess.Popen[bytes]", timeout_s: float) -> Iterator[bytes]:
        """Yield the relay's lines. It sends one, and then waits for an answer."""
        assert process.stdout and process.stderr
        deadline = time.monotonic() + timeout_s
        line = b""
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while selector.select(deadline - time.monotonic()):
                part = os.read(process.stdout.fileno(), MAX_MARK_BYTES)
                if not part:
                    cause = tail(process.stderr.read(8192).decode(errors="replace"))
                    raise Error(f"the guest was lost during `{self.command}`\n{cause}".strip())
                line += part
                if len(line) > MAX_MARK_BYTES:
                    raise Error(f"the name of a phase must be shorter than {MAX_MARK_BYTES} bytes")
                if line.endswith(b"\n"):
                    yield line
                    line = b""
        raise _TimedOutError(f"`{self.command}` did not end within {timeout_s:g} s")


def _fetch(place: Place, path: Path, target: Path) -> None:
    with place.spawn(f"head --bytes {MAX_KEPT_BYTES} -- {shlex.quote(str(path))}") as process:
        assert process.stdout
        content = process.stdout.read(MAX_KEPT_BYTES)  # A guest may send more than was asked.
        if process.wait(place.timeout_s):
            raise Error(f"the application left no file {path.name} to keep")
    outfile.write(target, content, 0o600)


def assignments(tpm_version: str, parameters: Mapping[str, Value]) -> str:
    """Return the variables that a command gets, as arguments of `env`."""
    values = {"TPM_VERSION": tpm_version, **parameters}
    return shlex.join(f"{name}={text_of(value)}" for name, value in values.items())


def text_of(value: Value) -> str:
    """Spell a parameter's value as TOML does."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def pack(files: Mapping[str, Path]) -> bytes:
    """Return a tar archive that depends on names, contents and execute bits alone."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, path in sorted(files.items()):
            member, status = tarfile.TarInfo(name), path.stat()
            member.size = status.st_size
            member.mode = 0o755 if status.st_mode & 0o100 else 0o644
            member.mtime = 1_000_000_000  # tar warns of 0
            with path.open("rb") as file:
                tar.addfile(member, file)
    return archive.getvalue()

"""A user's own application as a scenario: files, a shell command, and phase marks.

Its files are copied into each restored guest, so editing them builds and boots nothing.
"""

import hashlib
import io
import os
import selectors
import shlex
import subprocess
import tarfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support.messages import Progress, printable, tail
from swtpm_timing.errors import Error
from swtpm_timing.guests import foreign, images
from swtpm_timing.guests.guest import Guest
from swtpm_timing.scenarios import phase_marks
from swtpm_timing.scenarios.boot.readiness import Ready
from swtpm_timing.scenarios.definition import Scenario, Value
from swtpm_timing.scenarios.run import Run
from swtpm_timing.scenarios.without_vm import Host

# All applications go by one name, so that those with the same image share a saved guest.
NAME = "application"
FOLDER = "/opt/application"
FIRST_PHASE = "main"
MAX_PHASES = 200
MAX_MARK_BYTES = 200
MAX_KEPT_BYTES = 64 << 20
OUTPUT = "output.log"

UNPACK = f"mkdir -p {FOLDER} && cd {FOLDER} && tar -xf - || exit"

_MARKS = "/run/tpm-phase"
_INSTALL = "cat >/usr/local/bin/tpm-phase && chmod 755 /usr/local/bin/tpm-phase"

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


@dataclass(frozen=True)
class Application(Scenario):
    """`archive` is what `pack` made of its files. `own_image` takes the place of `own_layer`."""

    command: str
    archive: bytes
    own_layer: images.Layer
    own_image: foreign.OwnImage | None
    in_vm: bool = True
    keeps_output: bool = False
    kept_files: tuple[str, ...] = ()
    ready: Ready | None = None  # if its boot is measured

    def layer(self) -> images.Layer:
        return self.own_layer

    def image(self, progress: Progress) -> images.Image:
        if self.own_image:
            return foreign.adopt(self.own_image, progress)
        return super().image(progress)

    def values(self, given: Mapping[str, Value]) -> dict[str, Value]:
        return dict(given)

    def inputs(self) -> object:
        guest, layer = self.guests["guest"], self.own_layer
        return [
            *(self.command, hashlib.sha256(self.archive).hexdigest()),
            *(guest.memory_mib, guest.kernel_arguments, guest.prepare),
            *(list(layer.packages), list(layer.inputs), layer.playbook and layer.playbook.name),
            self.own_image and self.own_image.disk.digest,
            *(self.own_image.settings if self.own_image else []),
            *([] if layer.base == images.DEFAULT_BASE else [layer.base]),
            *([self.ready] if self.ready else []),
            *([] if self.in_vm else ["without a VM"]),
            *(
                ["keep", self.keeps_output, *self.kept_files]
                if self.keeps_output or self.kept_files
                else []
            ),
        ]

    def install(self, guest: Guest) -> None:
        """Give a restored guest `tpm-phase`, and the files unless `prepare` has had them."""
        if not self.guests["guest"].prepare:
            guest.run(UNPACK, self.archive)
        guest.run(_INSTALL, phase_marks.PROGRAM.read_bytes())

    def main(self, run: Run) -> None:
        if self.ready:
            run.boot(self.ready.kind, self.ready.value)
        if self.command:
            self._run_command(run)

    def _run_command(self, run: Run) -> None:
        guest: Guest | Host = run.guest
        if isinstance(guest, Host):
            folder, marks = str(guest.files), str(guest.marks)
        else:
            folder, marks = FOLDER, _MARKS
            self.install(guest)
        variables = {"TPM_VERSION": run.tpm_version, **run.parameters}
        relay = _RELAY.format(
            folder=shlex.quote(folder),
            marks=shlex.quote(marks),
            variables=shlex.join(f"{name}={text_of(value)}" for name, value in variables.items()),
            command=shlex.quote(self.command),
        )
        # The relay first waits for a line, so that starting ssh is no part of any phase.
        try:
            with guest.spawn(f"echo ready; read -r _\n{relay}") as process:
                self._follow(run, guest, process)
        except Error as error:
            with suppress(Error, OSError):  # The guest may be lost.
                _keep(guest, f"{marks}/log", run.keep, OUTPUT)
                if isinstance(error, _TimedOutError):
                    error.args = (f"{error}\n{_log_tail(guest)}".strip(),)
                self._keep_files(guest, folder, run.keep)
            raise
        if self.keeps_output:
            _keep(guest, f"{marks}/log", run.keep, OUTPUT)
        self._keep_files(guest, folder, run.keep)

    def _keep_files(self, guest: Guest | Host, folder: str, keep: Path | None) -> None:
        for name in self.kept_files:
            _keep(guest, str(Path(folder, name)), keep, f"kept.{Path(name).name}")

    def _follow(self, run: Run, guest: Guest | Host, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        lines = self._lines(process, run.guest.timeout_s)
        next(lines)
        kind, name = "trusted", FIRST_PHASE
        seen = Counter(span.name for span in run.spans)
        for _ in range(MAX_PHASES):
            seen[name] += 1
            unique = name if seen[name] == 1 else f"{name} ({seen[name]})"
            with run.baseline(unique) if kind == "baseline" else run.phase(unique):
                os.write(process.stdin.fileno(), b"\n")
                kind, _space, name = next(lines).partition(" ")
                if isinstance(guest, Host):
                    guest.tpm.settle()
                if kind == "exit" and name != "0":
                    log = _log_tail(guest)
                    raise Error(f"`{self.command}` ended with status {name}\n{log}".strip())
            if kind == "exit":
                return
        raise Error(f"an application has at most {MAX_PHASES} phases: mark a loop, not its rounds")

    def _lines(self, process: "subprocess.Popen[bytes]", timeout_s: float) -> Iterator[str]:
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
                    yield printable(line.decode(errors="replace"))
                    line = b""
        raise _TimedOutError(f"`{self.command}` did not end within {timeout_s:g} s")


def _keep(guest: Guest | Host, path: str, folder: Path | None, name: str) -> None:
    if not folder:
        return
    command = ["head", "--bytes", str(MAX_KEPT_BYTES), "--", path]
    with (folder / name).open("wb") as copy, guest.spawn(shlex.join(command)) as process:
        assert process.stdout
        # A guest may send more than it was asked for.
        copy.write(process.stdout.read(MAX_KEPT_BYTES))
        if process.wait(guest.timeout_s):
            raise Error(f"the application left no file {Path(path).name} to keep")


def _log_tail(guest: Guest | Host) -> str:
    if isinstance(guest, Host):
        return guest.log_tail()
    return tail(guest.run(f"tail -c 8192 {_MARKS}/log"))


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

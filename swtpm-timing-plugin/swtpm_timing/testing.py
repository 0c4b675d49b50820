"""What the pytest plugin's fixtures give to a test."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from swtpm_timing import profiles, traces
from swtpm_timing._support import lifetime
from swtpm_timing._support.formats import Table
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import machines
from swtpm_timing.guests.guest import Guest
from swtpm_timing.guests.ssh import CommandFailed
from swtpm_timing.launch.settings import Settings
from swtpm_timing.machine import TCTI_VARIABLES, Machine
from swtpm_timing.options import Options, typed
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.profiles import Profile
from swtpm_timing.scenarios import application, runner
from swtpm_timing.studies import applications
from swtpm_timing.virt.lab import Lab


@dataclass(frozen=True)
class Request:
    """The TPM that a test asks for."""

    profile: Profile
    settings: Settings
    tpm_version: str
    resource_manager: bool

    @classmethod
    def of(cls, name: str, settings: Mapping[str, object], folder: Path) -> "Request":
        """`name` may be a file, by its path from `folder`."""
        texts = {key: str(value) for key, value in settings.items()}
        profile = profiles.load(name, folder)
        version = texts.pop("tpm_version", profile.tpm_version or "2.0")
        if version not in TPM_VERSIONS:
            raise InputError(f'tpm_version must be "1.2" or "2.0", not {version!r}')
        profile.require_version(version)
        usual = {"resource_manager": str(version == "2.0"), "blank": "no"}
        asked = {key: texts.pop(key, default) for key, default in usual.items()}
        is_managed, is_blank = typed(asked, dict.fromkeys(usual, bool), "option").values()
        if is_managed and version != "2.0":
            raise InputError("only a TPM 2.0 has a resource manager")
        chosen = Settings(name, Options().with_texts(texts), start="blank" if is_blank else "chip")
        chosen.persona_of(profile)
        return cls(profile, chosen, version, is_managed)


class Traced:
    """A timed TPM's commands since the test got it, or since `clear`."""

    def __init__(self, request: Request, trace: traces.Trace) -> None:
        self.profile = request.profile
        self.options = request.settings.options
        self.tpm_version = request.tpm_version
        self.trace = trace
        self.clear()

    def clear(self) -> None:
        """Leave the commands so far out of `records` and `summary`."""
        self._skipped = sum(1 for _ in self._all())

    def records(self, command: str | None = None) -> list[traces.Record]:
        since = islice(self._all(), self._skipped, None)
        return [record for record in since if command in (None, record.command)]

    def summary(self) -> traces.Summary:
        return traces.summarize(islice(self._all(), self._skipped, None))

    def _all(self) -> traces.Trace:
        return self.trace


class TimedTpm(Traced):
    """A TPM that has had TPM_Startup. swtpm's own sockets bypass the resource manager."""

    def __init__(self, request: Request, machine: Machine) -> None:
        self._machine, self._is_managed = machine, request.resource_manager
        self.control_socket = machine.swtpm.control_socket
        super().__init__(request, machine.swtpm.trace)

    @property
    def data_socket(self) -> Path:
        self._machine.settle()  # A client that stays would hold up the resource manager's flushes.
        return self._machine.swtpm.data_socket

    @property
    def tcti(self) -> str:
        if self.tpm_version != "2.0":
            raise Error("a TPM 1.2 has no TCTI: send its commands to `data_socket`")
        return self._machine.tcti if self._is_managed else f"swtpm:path={self.data_socket}"

    def variables(self) -> dict[str, str]:
        """Return the environment variables that lead programs to this TPM."""
        if self.tpm_version != "2.0":
            return {}
        # Unlike the library search path, `tcti` works in the test's own process too.
        named = dict.fromkeys(TCTI_VARIABLES, self.tcti)
        return self._machine.library_variables() | named if self._is_managed else named

    def run(self, command: str, stdin: bytes = b"") -> str:
        """Run a shell command as `exec --tpm` would; return its output or raise."""
        environment = os.environ | self._machine.variables
        line = self._machine.command(["sh", "-c", command])
        done = subprocess.run(line, input=stdin, env=environment, capture_output=True, check=False)
        if done.returncode:
            raise CommandFailed(command, done.returncode, done.stderr.decode(errors="replace"))
        return done.stdout.decode(errors="replace")

    def _all(self) -> traces.Trace:
        self._machine.settle()
        return self.trace


class TimedVm(Traced):
    def __init__(self, request: Request, guest: Guest) -> None:
        assert guest.trace
        super().__init__(request, traces.read(guest.trace))
        self.guest = guest

    def run(self, command: str, stdin: bytes = b"") -> str:
        """Run a shell command as root, beside the files; return its output or raise."""
        return self.guest.run(f"cd {application.FOLDER} || exit\n{command}", stdin)


@contextmanager
def tpm(request: Request) -> Iterator[TimedTpm]:
    with lifetime.scratch_folder() as folder:
        chip, trace = request.profile, folder / "trace.jsonl"
        settings = replace(request.settings, has_timeouts=request.resource_manager)
        if request.resource_manager and settings.start != "blank":
            settings = replace(settings, start="machine")
        with Machine(folder, chip, settings, trace, None, request.tpm_version) as machine:
            yield TimedTpm(request, machine)


@contextmanager
def vm(lab: Lab, request: Request, settings: dict[str, Any], test_file: Path) -> Iterator[TimedVm]:
    """Restore a guest. `settings` are a study's keys for one; paths start at the test's folder."""
    table = Table({key: _plain(one) for key, one in settings.items()}, test_file, "tpm_guest.")
    table.allow_only(applications.GUEST_KEYS)
    own = applications.read(table, applications.Sources(test_file), "")
    made_as = machines.made_as(request.profile, request.settings)
    (state,) = runner.prepare(lab, own, request.tpm_version, print, made_as).values()
    with (
        machines.timing_in(lab, request.profile, request.settings) as timing,
        machines.restored(lab, state, timing) as guest,
    ):
        own.install(guest)
        yield TimedVm(request, guest)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    return str(value) if isinstance(value, Path) else value

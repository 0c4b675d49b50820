"""What the pytest plugin's fixtures give to a test."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from swtpm_timing import traces
from swtpm_timing._support import lifetime
from swtpm_timing._support.tomlfile import Table
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import machines
from swtpm_timing.guests.guest import Guest
from swtpm_timing.options import typed
from swtpm_timing.plugin import profile_cache
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.profiles import Profile, store
from swtpm_timing.scenarios import application, runner
from swtpm_timing.studies import applications
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.provided import TCTI_VARIABLES, ProvidedTpm
from swtpm_timing.virt.lab import Lab


@dataclass(frozen=True)
class Request:
    """The TPM that a test asks for."""

    profile: Profile
    settings: Settings
    tpm_version: str
    resource_manager: bool = False

    @classmethod
    def of(cls, name: str, settings: Mapping[str, object], folder: Path) -> "Request":
        """`name` may be a file, by its path from `folder`."""
        texts = {key: str(value) for key, value in settings.items()}
        profile = profile_cache.load(name, folder)
        version = texts.pop("tpm_version", profile.tpm_version or "2.0")
        if version not in TPM_VERSIONS:
            raise InputError(f'tpm_version must be "1.2" or "2.0", not {version!r}')
        profile.require_version(version)
        asked = {"resource_manager": texts.pop("resource_manager", "no")}
        is_managed = typed(asked, {"resource_manager": bool}, "option")["resource_manager"]
        if is_managed and version != "2.0":
            raise InputError("only a TPM 2.0 has a resource manager")
        chosen = Settings(name).with_texts(texts)
        if chosen.persona:
            store.persona_of(profile)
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
    """A swtpm that has had TPM_Startup, and serves one client at a time."""

    def __init__(self, request: Request, running: swtpm.Swtpm) -> None:
        super().__init__(request, running.trace)
        self.data_socket = running.data_socket
        self.control_socket = running.control_socket

    @property
    def tcti(self) -> str:
        if self.tpm_version != "2.0":
            raise Error("a TPM 1.2 has no TCTI: send its commands to `data_socket`")
        return f"swtpm:path={self.data_socket}"

    def variables(self) -> dict[str, str]:
        """Return what leads programs to this TPM."""
        return dict.fromkeys(TCTI_VARIABLES, self.tcti) if self.tpm_version == "2.0" else {}


class ManagedTpm(TimedTpm):
    """A TPM behind a resource manager, which holds swtpm's `data_socket`."""

    def __init__(self, request: Request, provided: ProvidedTpm) -> None:
        self._provided = provided
        super().__init__(request, provided.running)

    @property
    def tcti(self) -> str:
        return self._provided.tcti

    def variables(self) -> dict[str, str]:
        return self._provided.variables()

    def _all(self) -> traces.Trace:
        self._provided.settle()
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
    if request.resource_manager:
        with (
            lifetime.scratch_folder() as folder,
            ProvidedTpm(
                folder, request.profile, request.settings, folder / "trace.jsonl"
            ) as provided,
        ):
            yield ManagedTpm(request, provided)
        return
    with swtpm.started(request.tpm_version, request.profile, **request.settings.chosen) as running:
        running.connection.close()
        yield TimedTpm(request, running)


@contextmanager
def vm(lab: Lab, request: Request, settings: dict[str, Any], test_file: Path) -> Iterator[TimedVm]:
    """Restore a guest. `settings` are a study's keys for one; paths start at the test's folder."""
    table = Table({key: _plain(one) for key, one in settings.items()}, test_file, "tpm_guest.")
    table.allow_only(applications.GUEST_KEYS)
    own = applications.read(table, applications.Sources(test_file), "")
    persona_of = request.profile if request.settings.persona else None
    (state,) = runner.prepare(lab, own, request.tpm_version, print, persona_of).values()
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

"""Times every swtpm that a program starts through PATH. exec/shim.c reads the files made here."""

import itertools
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support import lifetime, paths, system
from swtpm_timing.errors import Error, InputError
from swtpm_timing.launch import phase_marks, preloading
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import TCG_BUS_MS
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.profiles import Profile

IDLE_SECONDS = 10


@dataclass(frozen=True)
class Shim:
    folder: Path
    trace_folder: Path

    @classmethod
    def made(cls, folder: Path, profile: Profile, settings: Settings, trace_folder: Path) -> "Shim":
        system.require(system.TPM)
        swtpm = system.past_wrapper("swtpm")
        swtpm = os.path.abspath(shutil.which(swtpm) or system.swtpm())  # noqa: PTH100
        _write_variables(folder, profile, settings)
        preloading.probe(swtpm := system.place_swtpm(swtpm, folder / "swtpm"))
        (folder / "stock").symlink_to(swtpm)
        (folder / "traces").symlink_to(trace_folder.absolute())
        (folder / "started").write_text("\n")  # takes its block before the disk can fill up
        (folder / "bin").mkdir()
        phase_marks.install(folder / "bin")
        # A copy, since the shim finds the folder by its own path, and launchers resolve links.
        shim = Path(shutil.copy(paths.SHIM, folder / "bin/swtpm"))
        if os.pathsep in str(folder) or not os.access(shim, os.X_OK):
            raise Error(f"no program on PATH can run from {folder.parent}: set another TMPDIR")
        return cls(folder, trace_folder)

    @property
    def path(self) -> str:
        return os.pathsep.join([str(self.folder / "bin"), *os.get_exec_path()])

    def new_trace(self) -> Path:
        """Return a trace, named as the shim names them, for a TPM that is started another way."""
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (trace := self.trace_folder / f"tpm-{number:04}.jsonl").touch(0o600, exist_ok=False)
                break
        with (self.folder / "started").open("a") as started:
            print(trace.name, file=started)
        return trace

    def traces(self) -> list[Path]:
        """Return the trace of each TPM that was timed. That of a swtpm that failed is removed."""
        for file in self._files():
            # On a full disk, a swtpm that ran leaves an empty trace too.
            if not file.stat().st_size and shutil.disk_usage(file).free:
                file.unlink()
        return self._files()

    def wait(self, on_delay: Callable[[], None]) -> bool:
        """Wait for the timed swtpms to end. Return False once they have been idle for too long."""
        start = active = time.monotonic()
        size, is_delayed = 0, False
        while lifetime.is_being_written(self.folder / "started"):
            time.sleep(0.02)
            now = time.monotonic()
            if size != (size := sum(one.stat().st_size for one in self._files())):
                active = now
            if now - active > IDLE_SECONDS:
                return False
            if now - start > 1 and not is_delayed:
                is_delayed = True
                on_delay()
        return True

    def untimed_versions(self) -> list[str]:
        """Return the version of each TPM that the settings did not fit."""
        return [one for one in self._started() if one in TPM_VERSIONS]

    def _files(self) -> list[Path]:
        files = (self.trace_folder / one for one in self._started() if one not in TPM_VERSIONS)
        return [file for file in files if file.exists()]

    def _started(self) -> list[str]:
        return (self.folder / "started").read_text().split()


def _write_variables(folder: Path, profile: Profile, settings: Settings) -> None:
    """A profile for either version may come with a fault or an extension that is for only one."""
    versions = [profile.tpm_version] if profile.tpm_version else TPM_VERSIONS
    refusals = []
    for version in versions:
        (own := folder / f"for-{version}").mkdir()
        arguments = ["--tpm2"] * (version == "2.0")
        try:
            ours = preloading.variables(profile, settings, arguments, own, None)
        except InputError as error:
            refusals.append(error)
            continue
        if settings.options.bus_ms is None:
            ours["SWTPM_TIMING_TCG_BUS_NS"] = str(round(TCG_BUS_MS * 1e6))
        variables = preloading.loader_variables() | ours
        entries = "".join(f"{name}={value}\0" for name, value in variables.items())
        (folder / version).write_bytes(os.fsencode(entries))
    if len(refusals) == len(versions):
        raise refusals[-1]

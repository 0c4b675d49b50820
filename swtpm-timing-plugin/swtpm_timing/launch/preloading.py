"""Makes the environment in which stock swtpm loads the plugin, and checks that it does.

Outside libvirt, every timed swtpm gets its environment from here.
"""

import os
import pwd
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from swtpm_timing._support import lifetime, paths, processes
from swtpm_timing._support.accounts import Account
from swtpm_timing._support.system import SWTPMS_PROFILE
from swtpm_timing.errors import Error, InputError
from swtpm_timing.launch import compiler, extension_files, new_tpm
from swtpm_timing.launch.settings import Settings
from swtpm_timing.profiles import Profile

_PROBE_SECONDS = 30
_PROBE_ANSWER = "swtpm-timing plugin loaded\n"

_probed: set[str] = set()


class NotLoadedError(Error):
    """The dynamic loader left the plugin out."""


def loader_variables() -> dict[str, str]:
    """Return what to add to each of the dynamic loader's lists."""
    library = paths.PRELOAD_LIBRARY
    if " " in str(library):
        # LD_PRELOAD has no way to quote a space, but the library search path takes one.
        return {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {"LD_PRELOAD": str(library)}


def environment() -> dict[str, str]:
    """Return this process's environment, with the plugin preloaded and none of its variables."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("SWTPM_TIMING_")
    }
    return inherited | {
        name: ":".join(filter(None, [inherited.get(name), value]))
        for name, value in loader_variables().items()
    }


def probe_once(swtpm: str) -> None:
    """For a process that starts many: the same program under the same loader is probed once."""
    loading = sorted(item for item in environment().items() if item[0].startswith(("LD_", "PATH")))
    if (key := repr([swtpm, loading])) not in _probed:
        probe(swtpm)
        _probed.add(key)


def probe(swtpm: str, *, library: Path | None = None, user: Account | None = None) -> None:
    """Prove that the plugin loads into a program, and can meter its libtpms.

    If it did not load, the loader would only warn. `library` is an installed copy of the plugin,
    which is tried as libvirtd would run it: with nothing of this process's environment.
    """
    loading = {"LD_PRELOAD": str(library)} if library else environment()
    try:
        variables = loading | {"SWTPM_TIMING_PROBE": "1"}
        command = [swtpm, "--version"]
        result = processes.run(command, env=variables, user=user, timeout_s=_PROBE_SECONDS)
    except processes.CannotRunError as error:
        raise InputError(f"{error}; is swtpm installed?") from None
    except processes.TimedOutError:
        raise NotLoadedError(f"the plugin did not load into {swtpm}: it did not answer") from None
    if "is not swtpm" in result.stderr:
        raise InputError(f"{swtpm} does not load libtpms; give the swtpm program itself after --")
    if refusal := re.search("^swtpm-timing: (.*)", result.stderr, re.MULTILINE):
        raise Error(refusal[1])
    if result.stdout != _PROBE_ANSWER:
        cause = result.stderr.partition("\n")[0] or "it may be set-user-ID or statically linked"
        if not library and SWTPMS_PROFILE.exists():
            cause += (
                f"\nswtpm has an AppArmor profile. Add the line\n"
                f'    "{paths.PRELOAD_LIBRARY}" mr,\n'
                f"to {SWTPMS_PROFILE.parent}/local/{SWTPMS_PROFILE.name}, and run"
                f" `sudo apparmor_parser --replace {SWTPMS_PROFILE}`"
            )
        raise NotLoadedError(f"the plugin did not load into {swtpm}: {cause}")


def variables(
    profile: Profile,
    settings: Settings,
    arguments: Sequence[str],
    folder: Path | None,
    trace: Path | None,
) -> dict[str, str]:
    """Return the variables that give these settings to the plugin, in a swtpm with `arguments`."""
    tpm_version = "2.0" if "--tpm2" in arguments else "1.2"
    compiled = compiler.compile_settings(profile, settings, tpm_version)
    files = {"TABLE": _store(folder, "table", compiled)}
    if tpm_version == "2.0" and (steps := new_tpm.steps(profile, settings)):
        files["SETUP"] = _store(folder, "steps", steps)
    if settings.extensions:
        user = runs_as(arguments)
        manifest = extension_files.manifest(settings.extensions, tpm_version, user)
        files["EXTENSIONS"] = _store(folder, "extensions", manifest)
    if trace:
        files["TRACE"] = trace.absolute()
    return {f"SWTPM_TIMING_{name}": str(path) for name, path in files.items()}


def for_swtpm(
    profile: Profile,
    settings: Settings,
    command: Sequence[str],
    folder: Path | None,
    trace: Path | None,
) -> dict[str, str]:
    """Return the whole environment for `command`, once the plugin has been seen to load there."""
    ours = variables(profile, settings, command[1:], folder, trace)
    probe_once(command[0])
    return environment() | ours


def _store(folder: Path | None, name: str, text: str) -> Path:
    """Without a folder the file is in memory, for a process that is about to become swtpm."""
    path = folder / name if folder else Path(f"/proc/self/fd/{os.memfd_create(name, flags=0)}")
    path.write_text(text, "utf-8")
    return path


# Every spelling that swtpm's getopt_long() takes. -d and -t have no value, so -r may follow them.
_RUNAS = re.compile(r"(?:-[dt]*r|--ru(?:n|na|nas)?(?:=|$))(.*)", re.DOTALL)


def runs_as(arguments: Sequence[str]) -> Account | None:
    """Return the account to which `--runas` takes swtpm from root, if it does."""
    name = None
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        if option := _RUNAS.fullmatch(argument):
            name = option[1] or following
    if name is None or os.geteuid() != 0:
        return None
    if name.isdecimal():
        return Account(int(name), int(name))
    try:
        return Account.of(pwd.getpwnam(name))
    except KeyError:
        raise InputError(f"--runas names the account {name!r}, which does not exist") from None


def check_trace(trace: Path) -> None:
    """Refuse a file that a new trace cannot or must not replace. An old trace is left whole."""
    try:
        if trace.is_file():
            with trace.open("r+b") as file:
                if not b'{"format":'.startswith(file.read(10)):
                    raise InputError(f"{trace} exists and is no trace; remove it, or name another")
                if lifetime.is_being_written(trace):
                    raise InputError(f"another swtpm is writing the trace {trace}")
                os.fchmod(file.fileno(), 0o600)
        elif not trace.exists():
            tempfile.TemporaryFile(dir=trace.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write the trace {trace}: {error.strerror}") from None

"""Gets the dynamic loader to put the plugin into a swtpm, and checks that it does."""

import re
from pathlib import Path

from swtpm_timing._support import paths, processes
from swtpm_timing._support.accounts import Account
from swtpm_timing.errors import Error, InputError
from swtpm_timing.plugin import relaunch

_PROBE_SECONDS = 30
_SWTPMS_PROFILE = Path("/etc/apparmor.d/usr.bin.swtpm")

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
    return relaunch.environment(loader_variables())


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
    preloading = {"LD_PRELOAD": str(library)} if library else environment()
    try:
        variables = preloading | {"SWTPM_TIMING_PROBE": "1"}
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
    if result.stdout != relaunch.PROBE_ANSWER:
        cause = result.stderr.partition("\n")[0] or "it may be set-user-ID or statically linked"
        if not library and _SWTPMS_PROFILE.exists():
            cause += (
                f"\nswtpm has an AppArmor profile. Add the line\n"
                f'    "{paths.PRELOAD_LIBRARY}" mr,\n'
                f"to {_SWTPMS_PROFILE.parent}/local/{_SWTPMS_PROFILE.name}, and run"
                f" `sudo apparmor_parser --replace {_SWTPMS_PROFILE}`"
            )
        raise NotLoadedError(f"the plugin did not load into {swtpm}: {cause}")

"""The one way to start a timed swtpm outside libvirt."""

from collections.abc import Callable, Sequence
from pathlib import Path

from swtpm_timing.plugin import compiler, extension_files, preloading, swtpm_arguments
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import Profile

Store = Callable[[str, str], Path | str]
"""Puts a text, under a name, where the plugin can read it, and returns that path."""


def variables(
    profile: Profile,
    settings: Settings,
    arguments: Sequence[str],
    store: Store,
    trace: Path | None,
) -> dict[str, str]:
    """Return the variables that give these settings to the plugin, in a swtpm with `arguments`."""
    tpm_version = swtpm_arguments.tpm_version(arguments)
    compiled = compiler.compile_settings(profile, settings, tpm_version)
    files = {"TABLE": store("table", compiled)}
    if settings.extensions:
        user = swtpm_arguments.runs_as(arguments)
        manifest = extension_files.manifest(settings.extensions, tpm_version, user)
        files["EXTENSIONS"] = store("extensions", manifest)
    if trace:
        files["TRACE"] = trace.absolute()
    return {f"SWTPM_TIMING_{name}": str(path) for name, path in files.items()}


def environment(
    profile: Profile, settings: Settings, command: Sequence[str], store: Store, trace: Path | None
) -> dict[str, str]:
    """Return the whole environment for `command`, once the plugin has been seen to load there."""
    ours = variables(profile, settings, command[1:], store, trace)
    preloading.probe_once(command[0])
    return preloading.environment() | ours


def in_folder(folder: Path) -> Store:
    def store(name: str, text: str) -> Path:
        (folder / name).write_text(text)
        return folder / name

    return store

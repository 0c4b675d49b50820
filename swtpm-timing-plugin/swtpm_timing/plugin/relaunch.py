"""The last step of `swtpm-timing run`, and a short cut to it for options that were used before.

A launcher may not wait long for swtpm's socket, and importing the command line takes ten times as
long as this does. So it imports next to nothing, and leaves every mistake to the long way round.
"""

import marshal
import os
from collections.abc import Mapping, Sequence

from swtpm_timing._support import file_cache
from swtpm_timing.errors import InputError

PROBE_ANSWER = "swtpm-timing plugin loaded\n"


def environment(loader_variables: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment, with the plugin preloaded and none of its variables."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("SWTPM_TIMING_")
    }
    return inherited | {
        name: ":".join(filter(None, [inherited.get(name), value]))
        for name, value in loader_variables.items()
    }


def in_memory(name: str, text: str) -> str:
    """Return a file that leaves nothing to clean up once this process is swtpm."""
    path = f"/proc/self/fd/{os.memfd_create(name, flags=0)}"
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
    return path


def make_empty(trace: str) -> None:
    try:
        if os.path.isfile(trace):
            with open(trace, "r+b") as file:
                if not b'{"format":'.startswith(file.read(10)):
                    raise InputError(f"{trace} exists and is no trace; remove it, or name another")
                os.fchmod(file.fileno(), 0o600)
                file.truncate(0)
        elif not os.path.exists(trace):
            os.close(os.open(trace, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise InputError(f"cannot write the trace {trace}: {error.strerror}") from None


def split(arguments: Sequence[str]) -> tuple[str, str | None, list[str]] | None:
    """Return all that decides the compiled settings; the trace; and swtpm's command line."""
    if "--" not in arguments[:-1]:
        return None
    end, trace = arguments.index("--"), None
    options, command = list(arguments[:end]), list(arguments[end + 1 :])
    if "--trace" in options[:-1]:
        place = options.index("--trace")
        trace, options[place + 1] = options[place + 1], ""
    return (
        repr([__file__, options, command[0], "--tpm2" in command, os.get_exec_path()]),
        trace,
        command,
    )


def exec_if_cached(arguments: Sequence[str]) -> None:
    """Become swtpm, if `run` was given these options before. Otherwise return."""
    key, trace, command = split(arguments) or ("", None, [])
    if not key or not (cached := file_cache.get(file_cache.users_folder(), key)):
        return
    program, loader_variables, compiled = marshal.loads(cached)
    variables = environment(loader_variables)
    try:
        if not _loads(program, variables) or (trace is not None and os.path.isdir(trace or ".")):
            return
        if trace:
            make_empty(trace)
            variables["SWTPM_TIMING_TRACE"] = os.path.join(os.getcwd(), trace)
    except (InputError, OSError):
        return
    variables["SWTPM_TIMING_TABLE"] = in_memory("table", compiled)
    os.execvpe(program, command, variables)


def _loads(program: str, variables: Mapping[str, str]) -> bool:
    answer, theirs = os.pipe()
    streams = [(os.POSIX_SPAWN_DUP2, theirs, stream) for stream in (1, 2)]
    probing = {**variables, "SWTPM_TIMING_PROBE": "1"}
    with open(answer, "rb") as file:
        try:
            child = os.posix_spawnp(program, [program, "--version"], probing, file_actions=streams)
        finally:
            os.close(theirs)
        said = file.read()
    os.waitpid(child, 0)
    return said == PROBE_ANSWER.encode()

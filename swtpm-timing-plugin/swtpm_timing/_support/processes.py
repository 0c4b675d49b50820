"""Runs a program to its end, with no input, and captures what it prints."""

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from swtpm_timing._support.accounts import Account
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error

Command = Sequence[str | Path]


class CannotRunError(Error):
    """The program is missing, or may not be run."""

    def __init__(self, program: str | Path, cause: str | None) -> None:
        super().__init__(f"cannot run {program}: {cause}")
        self.cause = cause


class TimedOutError(Error):
    """The program overran its time, and was killed."""


def run(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    user: Account | None = None,
    timeout_s: float | None = None,
    title: str | None = None,
) -> subprocess.CompletedProcess[str]:
    """Return the finished process, whatever its exit status. `title` names it in messages."""
    uid, gid, groups = user or (None, None, None)
    try:
        return subprocess.run(
            command,
            env=env,
            user=uid,
            group=gid,
            extra_groups=groups,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            check=False,
        )
    except OSError as error:
        raise CannotRunError(command[0], error.strerror) from None
    except subprocess.TimeoutExpired:
        name = title or _quoted(command)
        raise TimedOutError(f"{name} did not return within {timeout_s:g} s") from None


def output(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
    title: str | None = None,
) -> str:
    """Return the program's standard output, or raise `Error` with the end of its complaint."""
    done = run(command, env=env, timeout_s=timeout_s, title=title)
    if done.returncode:
        raise Error(f"{title or _quoted(command)} failed:\n{tail(done.stderr)}")
    return done.stdout


def _quoted(command: Command) -> str:
    return f"`{shlex.join(map(str, command))}`"

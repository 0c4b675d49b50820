"""Finds extensions, and writes the manifest that tells the plugin how to start them."""

import hashlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from swtpm_timing._support import paths, processes
from swtpm_timing._support.accounts import Account
from swtpm_timing.errors import InputError, suggestion

SHIPPED = paths.DATA / "extensions"
ADMINISTRATORS = Path("/etc/swtpm-timing/extensions")

ERASE = "erase"
"""In place of an extension: remove all extensions' state from the TPM."""

MAX_EXTENSIONS = 16
MAX_CLAIMS = 256

_FIRST_LINE = "swtpm-timing-extensions 1"
_RUNNER = (sys.executable, "-I", "-B", "-m", "swtpm_timing.extension.runner")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_LOAD_SECONDS = 60


def names() -> list[str]:
    """Return every name that `find` knows."""
    return sorted(_files())


def find(name: str) -> Path:
    """Return the file of a named extension. It never takes a path, so a root hook may call it."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.120} is not the name of an extension; to use a file of your own, put it in"
            f" {ADMINISTRATORS} and give its name without the suffix"
        )
    files = _files()
    if name not in files:
        hint = suggestion(name.lower(), files)
        raise InputError(f"unknown extension {name!r}{hint}; there are: {', '.join(sorted(files))}")
    return files[name]


def manifest(extensions: Sequence[str], tpm_version: str, user: Account | None = None) -> str:
    """Describe extensions, each a name or a file, once they have loaded in a process of `user`."""
    if ERASE in extensions:
        if len(extensions) > 1:
            raise InputError(f"{ERASE} removes the state of all extensions: give it alone")
        return f"{_FIRST_LINE}\nerase\n"
    files = [_file(one) for one in extensions]
    if len(files) > MAX_EXTENSIONS:
        raise InputError(f"a TPM has at most {MAX_EXTENSIONS} extensions")
    if len({file.stem for file in files}) < len(files):
        raise InputError("two extensions have one name, and would share their state: keep one")
    arguments = [tpm_version, *map(str, files)]
    claims = _claims(arguments, user)
    if len(claims) > MAX_CLAIMS:
        raise InputError(f"the extensions claim more than {MAX_CLAIMS} commands")
    runner = [f"argument {argument}" for argument in (*_RUNNER, "serve", *arguments)]
    return "\n".join([_FIRST_LINE, *runner, *claims, ""])


def digest(extensions: Sequence[str]) -> str | None:
    """Return a digest of those of the named extensions that are the administrator's, if any are.

    A shipped one keeps its meaning from release to release, though its text may change.
    """
    files = [find(name) for name in sorted(set(extensions) - {ERASE})]
    own = [(file.name, file.read_bytes().hex()) for file in files if file.parent != SHIPPED]
    return f"sha256:{hashlib.sha256(json.dumps(own).encode()).hexdigest()}" if own else None


def commands(extensions: Sequence[str], tpm_version: str) -> set[str]:
    """Return the commands that named extensions add, as traces name them."""
    claims = _claims([tpm_version, *(str(find(name)) for name in extensions)], None)
    return {claim.split()[-1] for claim in claims} - {"-"}


def _files() -> dict[str, Path]:
    return {path.stem: path for folder in (SHIPPED, ADMINISTRATORS) for path in folder.glob("*.py")}


def _file(name_or_file: str) -> Path:
    if "/" not in name_or_file and not name_or_file.lower().endswith(".py"):
        return find(name_or_file)
    path = Path(name_or_file).absolute()
    if not str(path).isprintable() or not path.is_file():
        raise InputError(f"there is no extension file {name_or_file!r}")
    return path


def _claims(arguments: Sequence[str], user: Account | None) -> list[str]:
    try:
        # The plugin will start it with an empty environment too.
        command = [*_RUNNER, "claims", *arguments]
        result = processes.run(command, env={}, user=user, timeout_s=_LOAD_SECONDS)
    except processes.TimedOutError:
        raise InputError(f"the extensions did not load within {_LOAD_SECONDS} s") from None
    except processes.CannotRunError as error:
        raise InputError(
            f"swtpm's account cannot run {sys.executable} for the extensions: {error.cause};"
            " install swtpm-timing where every account can read it"
        ) from None
    if result.returncode or not result.stdout:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise InputError(cause or "an extension ended its process while it was being loaded")
    return result.stdout.splitlines()

"""Caches results that depend only on a key and on some files, for as long as those are unchanged.

An entry is used only if it and its folder are this user's, and nobody else may write them. Any
failure just means that there is none. This is for quick starts, so it does without pathlib.
"""

import marshal
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress

CACHE_VARIABLE = "SWTPM_TIMING_CACHE"

_MAX_ENTRIES = 1021
# A file that changed this recently could change again and keep its time stamps.
_SETTLED_NS = 2 * 10**9


def cache_folder() -> str:
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get(CACHE_VARIABLE) or f"{usual}/swtpm-timing")


def users_folder() -> str:
    return f"{cache_folder()}/compiled"


def get(folder: str, key: str) -> bytes | None:
    with suppress(OSError, EOFError, ValueError, TypeError):
        opened = _open_if_ours(folder, os.O_DIRECTORY, None)
        try:
            with open(_open_if_ours(_name(key), os.O_NONBLOCK, opened), "rb") as file:
                cached_key, stamps, value = marshal.loads(file.read())
        finally:
            os.close(opened)
        if cached_key == key and all(_stamp(path) == stamps[path] for path in stamps):
            return bytes(value)
    return None


def put(
    folder: str, key: str, value: bytes, inputs: Iterable[os.PathLike[str]], began_ns: int
) -> None:
    """`began_ns` is the time before any of the `inputs` was read."""
    with suppress(OSError):
        stamps = {path: _stamp(path) for path in dict.fromkeys(map(os.fspath, inputs))}
        above = folder
        while not os.path.exists(above):
            above = os.path.dirname(above)
        # Under sudo, the home may be another user's.
        if os.stat(above).st_uid != os.geteuid() or any(
            stamp and stamp[0] >= began_ns - _SETTLED_NS for stamp in stamps.values()
        ):
            return
        os.makedirs(folder, 0o700, exist_ok=True)
        opened, draft = _open_if_ours(folder, os.O_DIRECTORY, None), f".{os.getpid()}"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(os.open(draft, flags, 0o600, dir_fd=opened), "wb") as file:
                file.write(marshal.dumps((key, stamps, value)))
            os.replace(draft, _name(key), src_dir_fd=opened, dst_dir_fd=opened)
        finally:
            os.close(opened)


def _name(key: str) -> str:
    return str(zlib.crc32(os.fsencode(key)) % _MAX_ENTRIES)


def _open_if_ours(path: str, flags: int, folder: int | None) -> int:
    opened = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=folder)
    facts = os.fstat(opened)
    if facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
        os.close(opened)
        raise PermissionError(path)
    return opened


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        facts = os.stat(path)
    except FileNotFoundError:
        return None
    return facts.st_ctime_ns, facts.st_dev, facts.st_ino, facts.st_size

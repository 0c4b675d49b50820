"""What every stored format shares: a version, which a release checks before all else."""

from typing import TypeVar

import msgspec

from swtpm_timing.errors import InputError

_T = TypeVar("_T")


class _Versioned(msgspec.Struct):
    format: int


def require_known(found: int, newest: int) -> None:
    """Refuse a version that this release does not read."""
    if found > newest:
        raise InputError(
            f"format {found} is newer than this release, which reads format {newest};"
            " upgrade swtpm-timing"
        )
    if found < 1:
        raise InputError(f"there is no format {found}; formats count from 1")


def decode_json(text: str | bytes, kind: type[_T], newest: int) -> _T:
    """Decode an object that has a `format`. Raises ValueError if it is damaged."""
    try:
        require_known(msgspec.json.decode(text, type=_Versioned).format, newest)
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None

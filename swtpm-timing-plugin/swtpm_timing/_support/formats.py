"""Reads users' files: as text, and as JSON or TOML with a version and each mistake's place."""

import io
import math
import re
import reprlib
import tomllib
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from swtpm_timing.errors import InputError, blamed, suggestion

MAX_BYTES = 1 << 20


_T = TypeVar("_T")


MAX_NUMBER = 1e9
MAX_KEY_PARTS = 32

# tomllib takes time and memory by the square of a key's parts, so those are counted beforehand.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_KEY_PARTS}}}")


def read_text(source: Path | BinaryIO, limit: int = MAX_BYTES) -> str:
    """Return a UTF-8 file, or standard input, without a BOM and with plain line ends."""
    name = source if isinstance(source, Path) else "standard input"
    try:
        binary = source.open("rb") if isinstance(source, Path) else source
        with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    if len(text) > limit:
        raise InputError(f"{name}: larger than the limit of {limit >> 20} MiB")
    return text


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


class Table:
    """A TOML table that knows its file and key. Each getter refuses a missing or invalid value."""

    def __init__(self, values: dict[str, Any], path: Path, place: str = "") -> None:
        self._values = values
        self._path = path
        self._place = place

    @classmethod
    def read(cls, path: Path, newest: int) -> "Table":
        """Read a file that says `format`, unless that is later than the `newest` known."""
        text = read_text(path)
        if _DEEP_KEY.search(text):
            raise InputError(f"{path}: a key has more than {MAX_KEY_PARTS} parts")
        try:
            top = cls(tomllib.loads(text), path)
        except tomllib.TOMLDecodeError as error:
            raise InputError(
                f"{path}: not valid TOML: {error}{_odd_character(text, error)}"
            ) from None
        except ValueError:
            raise InputError(f"{path}: a number has too many digits") from None
        except RecursionError:
            raise InputError(f"{path}: values are nested too deeply") from None
        if "format" not in top:
            raise top.error("format", f"missing; begin the file with format = {newest}")
        found = top.count("format")
        with blamed(path):
            require_known(found, newest)
        return top

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self._path}: {self._place}{key}: {cause}")

    def blamed(self, key: str) -> AbstractContextManager[None]:
        """Give the place of a key to a refusal that comes from elsewhere."""
        return blamed(f"{self._path}: {self._place}{key}")

    def allow_only(self, known: Collection[str]) -> None:
        for key in self:
            if key not in known:
                raise self.error(key, f"unknown key{suggestion(key.lower(), known)}")

    def text(self, key: str) -> str:
        value: str = self._get(key, str, "text in quotes")
        if not value.strip():
            raise self.error(key, "is empty")
        if "\0" in value:
            raise self.error(key, "holds a NUL character")
        return value

    def optional_text(self, key: str) -> str | None:
        return self.text(key) if key in self else None

    def choice(self, key: str, allowed: Collection[str]) -> str:
        value = self.text(key).strip()
        if value.lower() not in allowed:
            raise self.error(key, f"must be one of {', '.join(allowed)}, not {value!r}")
        return value.lower()

    def flag(self, key: str, *, default: bool) -> bool:
        value = self._values.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, f"must be true or false, not {_shown(value)}")
        return value

    def signed_number(self, key: str) -> float:
        value: float = self._get(key, int | float, "a number")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(key, f"must be a finite number, not {value}")
        return value

    def number(self, key: str, most: float = MAX_NUMBER) -> float:
        """Return a finite number that is not negative."""
        value = self.signed_number(key)
        if value < 0:
            raise self.error(key, f"must not be negative, but is {_shown(value)}")
        if value > most:
            raise self.error(key, f"must be at most {most:.0f}")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def count(self, key: str, most: float = MAX_NUMBER) -> int:
        self._get(key, int, "a whole number")
        return int(self.number(key, most))

    def texts(self, key: str) -> list[str]:
        """Return a list of texts, or one text as a list. It is empty if it is missing."""
        values = self._as_list(key) if key in self else []
        if not all(isinstance(value, str) and value.strip() for value in values):
            raise self.error(key, f"must be a list of texts in quotes, not {_shown(values)}")
        return [value.strip() for value in values]

    def value(self, key: str) -> str | int | float | bool:
        if isinstance(self._values.get(key), list):
            raise self.error(key, "must be one value, not a list")
        return self.values(key)[0]

    def values(self, key: str) -> list[str | int | float | bool]:
        """Return a list of at least one plain value, or one such value as a list."""
        values = self._as_list(key)
        if not values or not all(isinstance(value, str | int | float) for value in values):
            raise self.error(key, "must be text, a number, true or false, or a list of those")
        if any(isinstance(value, float) and not math.isfinite(value) for value in values):
            raise self.error(key, "must be finite")
        if any(isinstance(value, int) and value.bit_length() > 64 for value in values):
            raise self.error(key, "must fit in 64 bits; put a longer number in quotes")
        return values

    def table(self, key: str) -> "Table":
        """Return a table, which is empty if it is missing."""
        values = self._get(key, dict, "a table") if key in self else {}
        return Table(values, self._path, f"{self._place}{key}.")

    def tables(self, key: str) -> list["Table"]:
        """Return an array of tables, which is empty if it is missing. Places count from 1."""
        kind = f"a list of [[{key}]] tables"
        values = self._get(key, list, kind) if key in self else []
        if not all(isinstance(value, dict) for value in values):
            raise self.error(key, f"must be {kind}")
        return [
            Table(value, self._path, f"{self._place}{key}[{number}].")
            for number, value in enumerate(values, 1)
        ]

    def _as_list(self, key: str) -> list[Any]:
        if key not in self:
            raise self.error(key, "missing")
        value = self._values[key]
        values = value if isinstance(value, list) else [value]
        if any(isinstance(one, str) and "\0" in one for one in values):
            raise self.error(key, "holds a NUL character")
        return values

    def _get(self, key: str, types: Any, kind: str) -> Any:
        if key not in self:
            raise self.error(key, f"missing; it must be {kind}")
        value = self._values[key]
        if isinstance(value, bool) or not isinstance(value, types):
            raise self.error(key, f"must be {kind}, not {_shown(value)}")
        return value


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number of thousands of digits"


def _odd_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Name the character at an error's position, if it only looks like a space, quote or dash."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f": a {unicodedata.name(found, ascii(found))} is there"

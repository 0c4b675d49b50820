"""Reads a trace a line at a time, so that its length does not matter."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import msgspec

from swtpm_timing._support import formats
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work

FORMAT = 1
MAX_LINE_LENGTH = 1 << 16

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=4e12)]
_Word = Annotated[str, msgspec.Meta(max_length=63)]


class TruncatedTraceWarning(UserWarning):
    """A trace ends before its run did: its disk was full, or it reached its limit."""


class Needs(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What the parameters of a TPM 2.0 command name. The fields are the tables of a persona."""

    commands: tuple[_Word, ...] = ()
    algorithms: tuple[_Word, ...] = ()
    curves: tuple[_Word, ...] = ()
    key_sizes: tuple[_Word, ...] = ()
    pcr_banks: tuple[_Word, ...] = ()
    limits: dict[_Word, _Count] = {}


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, eq=False):
    """One command."""

    seq: Annotated[int, msgspec.Meta(ge=0)]
    time: _Amount
    command: _Word
    variant: _Word = ""
    template: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8}$")] | None = None
    rc: _Count
    in_bytes: _Count
    out_bytes: _Count
    ops: dict[str, _Count]
    idle_ms: _Amount
    charged_ms: _Amount
    basis: Literal["measured", "derived", "assumed"]
    assumed_ms: _Amount = 0.0
    charged_mj: Annotated[float, msgspec.Meta(ge=0)] | None = None
    delivered_ms: _Amount
    late: bool = False
    interrupted: str | None = None
    fault: str | None = None
    stall_ms: _Amount = 0.0
    changed: dict[str, Any] | None = None
    last: bool = False
    needs: Needs | None = None
    refused: _Word | None = None
    mean_ms: _Amount | None = None
    inflated_ms: _Amount = 0.0

    def __eq__(self, other: object) -> bool:
        """Leave out `mean_ms`, which older traces lack, so that they too reprice to themselves."""
        return isinstance(other, Record) and all(
            getattr(self, name) == getattr(other, name)
            for name in self.__struct_fields__
            if name != "mean_ms"
        )

    def __hash__(self) -> int:
        return hash((self.seq, self.time))

    @property
    def work(self) -> Work:
        return Work(
            self.command,
            self.in_bytes,
            self.out_bytes,
            self.ops,
            self.variant,
            self.rc,
            self.template,
            self.idle_ms,
        )


_DECODER = msgspec.json.Decoder(Record)


class _Header(msgspec.Struct):
    profile: str
    digest: str
    options: Options
    tpm_version: Literal["1.2", "2.0"]
    versions: dict[str, str] = {}


@dataclass(frozen=True)
class Trace:
    """A trace file. Each iteration reads its commands afresh, as far as they are written."""

    path: Path
    header: dict[str, Any]
    options: Options

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(records for *_, records in self.blocks(MAX_LINE_LENGTH // 2))

    def blocks(self, characters: int) -> Iterator[tuple[str, int, Iterator[Record]]]:
        """Yield whole lines, about so much at a time: their text, count and records."""
        with _open(self.path) as file, _as_utf8(self.path):
            number, _ = next(_lines(file, self.path), (0, ""))
            while text := file.read(characters):
                text += file.readline(MAX_LINE_LENGTH)
                count = text.count("\n")
                yield (
                    text,
                    count,
                    chain.from_iterable(map(self._decoded, [text], [count], [number])),
                )
                if not text.endswith("\n"):
                    return
                number += count

    def _decoded(self, text: str, count: int, lines_before: int) -> Iterable[Record]:
        """Decode the lines in one call, unless there may be something to say about one of them."""
        if text.endswith("\n") and len(text) < MAX_LINE_LENGTH and '"last"' not in text:
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                records = _DECODER.decode_lines(text)
                if len(records) == count:
                    return records
        return self._one_by_one(text, lines_before)

    def _one_by_one(self, text: str, lines_before: int) -> Iterator[Record]:
        for number, line in _lines(io.StringIO(text), self.path, lines_before):
            try:
                record = _DECODER.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                if line.endswith("\n"):
                    raise InputError(
                        f"{self.path}: line {number}: not a command of a trace: {error}"
                    ) from None
                self._warn(f"line {number} is cut off, and was left out")
                return
            if record.last:
                self._warn("it reached its limit of size; any later commands are missing")
            yield record

    def _warn(self, cause: str) -> None:
        warnings.warn(f"{self.path}: {cause}", TruncatedTraceWarning, stacklevel=3)


def recent(path: Path) -> list[Record]:
    """Return the latest commands, oldest first, from the ring that a running plugin keeps."""
    records = []
    for slot in path.read_bytes().splitlines():
        with contextlib.suppress(msgspec.DecodeError):  # it is being written
            records.append(msgspec.json.decode(slot.lstrip(b"\0"), type=Record))
    return sorted(records, key=lambda record: record.seq)


def read(path: str | Path) -> Trace:
    path = Path(path)
    with _open(path) as file:
        _, line = next(_lines(file, path), (0, ""))
    if not line:
        raise InputError(f"{path}: the file is empty; a trace begins with a header line")
    try:
        with blamed(path):
            header = formats.decode_json(line, dict[str, Any], FORMAT)
            return Trace(path, header, msgspec.convert(header, _Header).options)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: not a trace: its first line is no header ({error})") from None


def read_all(paths: Iterable[Path]) -> list[Trace]:
    """Read traces, and every `*.jsonl` of each folder among them. None is read twice."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not (found := sorted(path.glob("*.jsonl")) if path.is_dir() else [path]):
            raise InputError(f"{path}: this folder holds no trace (*.jsonl)")
        files |= {file.resolve(): file for file in found}
    return [read(file) for file in files.values()]


def _open(path: Path) -> IO[str]:
    try:
        if path.is_fifo():
            raise InputError(f"{path}: a trace is read more than once; give a file, not a pipe")
        return path.open(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _lines(file: IO[str], path: Path, before: int = 0) -> Iterator[tuple[int, str]]:
    with _as_utf8(path):
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH), ""), before + 1):
            if len(line) == MAX_LINE_LENGTH:
                raise InputError(f"{path}: line {number}: too long to be a line of a trace")
            if not line.isspace():
                yield number, line


@contextlib.contextmanager
def _as_utf8(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path}: not a trace: it is not UTF-8 text") from None

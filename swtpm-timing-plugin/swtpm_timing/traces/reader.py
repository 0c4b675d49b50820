"""Reads a trace a line at a time, so that its length does not matter."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import msgspec

from swtpm_timing._support import formats
from swtpm_timing._support.lifetime import is_being_written
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work

FORMAT = 1
MAX_LINE_LENGTH = 1 << 16

_FIRST_RELEASE = "0.1.0"
# The bytes, cipher blocks and hash blocks of a context.
_CONTEXTS = {
    "session": (414, 20, 10),
    "sequence": (349, 16, 10),
    "p256": (450, 23, 10),
    "rsa": (1232, 72, 17),
}
_EXTENDS = ("TPM2_PCR_Extend", "TPM2_PCR_Event", "TPM2_EventSequenceComplete")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=4e12)]
_Word = Annotated[str, msgspec.Meta(max_length=63)]


# These change what happened or which times were drawn, but not what a command costs.
_HARMLESS = ("seed", "mode", "faults")
_REPRICE = "`trace reprice` prices them all alike"


class TruncatedTraceWarning(UserWarning):
    """A trace ends before its run did: its disk was full, it reached its limit, or swtpm died."""


class Needs(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What the parameters of a TPM 2.0 command name. The fields are the tables of a persona."""

    commands: tuple[_Word, ...] = ()
    algorithms: tuple[_Word, ...] = ()
    curves: tuple[_Word, ...] = ()
    key_sizes: tuple[_Word, ...] = ()
    pcr_banks: tuple[_Word, ...] = ()
    limits: dict[_Word, _Count] = {}


class Swaps(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a real machine's resource manager did inside a command's time. Each is a key's type."""

    loads: Annotated[tuple[_Word, ...], msgspec.Meta(max_length=8)] = ()
    saves: Annotated[tuple[_Word, ...], msgspec.Meta(max_length=8)] = ()
    ended: Annotated[int, msgspec.Meta(ge=0, le=8)] = 0  # could not be saved, since they were gone


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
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
    pcr: _Count | None = None
    key: _Count | None = None
    key_use: _Word | None = None
    swaps: Swaps | None = None
    assumed_work: bool = False

    def __hash__(self) -> int:
        return hash((self.seq, self.time))

    @property
    def is_extend(self) -> bool:
        return self.command in _EXTENDS and self.rc == 0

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


class _End(msgspec.Struct):
    end: int


def _count_at_end(line: str) -> int | None:
    """Return how many commands the trace should hold, if this is its closing line."""
    try:
        return msgspec.json.decode(line, type=_End).end
    except (msgspec.DecodeError, RecursionError):
        return None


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
        return self._records(self._warn)

    @property
    def is_recorded(self) -> bool:
        """Whether its times are a real TPM's."""
        return "recorded" in self.header

    def is_whole(self) -> bool | None:
        """Return whether every command so far is in it; None if it is too old to show that."""
        if self.gap():
            return False
        return True if self.header.get("closes") else None

    def gap(self) -> str | None:
        """Return why commands are or may be missing, if the trace shows it."""
        causes: list[str] = []
        for _ in self._records(causes.append):
            pass
        return causes[0] if causes else None

    def _records(self, note_gap: Callable[[str], None]) -> Iterator[Record]:
        is_running = is_being_written(self.path)
        must_close, count = self.header.get("closes") and not is_running, 0
        with _open(self.path) as file:
            lines = _lines(file, self.path)
            next(lines, None)
            for number, line in lines:
                try:
                    record = _DECODER.decode(line)
                except (msgspec.DecodeError, RecursionError) as error:
                    if (written := _count_at_end(line)) is not None:
                        must_close = False
                        if written != count:
                            note_gap(f"it holds {count} commands, but {written} were recorded")
                        continue
                    if line.endswith("\n"):
                        raise InputError(
                            f"{self.path}: line {number}: not a command of a trace: {error}"
                        ) from None
                    if not is_running:
                        note_gap(f"line {number} is cut off, and was left out")
                    return
                if record.last:
                    must_close = False
                    note_gap("it reached its limit of size; any later commands are missing")
                count += 1
                yield record
        if must_close:
            note_gap(
                "it has no closing line, so later commands may be missing: swtpm was killed, the"
                " disk was full, or the file was copied too early"
            )

    @cached_property
    def has_means(self) -> bool:
        """Whether a line without `mean_ms` was charged its mean. The oldest traces never say."""
        release = self.header.get("versions", {}).get("swtpm-timing")
        if release != _FIRST_RELEASE or self.options.variance == "mean":
            return True
        with _open(self.path) as file:
            lines = _lines(file, self.path)
            return "has_means" in self.header or any('"mean_ms"' in line for _, line in lines)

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


def holds_traces(path: Path) -> bool:
    """Return whether a file begins as a trace does, or a folder has such files."""
    with (
        contextlib.suppress(InputError, UnicodeDecodeError),
        _open(next(path.glob("*.jsonl"), path)) as file,
    ):
        return file.read(MAX_LINE_LENGTH).lstrip().startswith('{"format"')
    return False


def _open(path: Path) -> IO[str]:
    try:
        if path.is_fifo():
            raise InputError(f"{path}: a trace is read more than once; give a file, not a pipe")
        return path.open(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    try:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH), ""), 1):
            if len(line) == MAX_LINE_LENGTH:
                raise InputError(f"{path}: line {number}: too long to be a line of a trace")
            if not line.isspace():
                yield number, line
    except UnicodeDecodeError:
        raise InputError(f"{path}: not a trace: it is not UTF-8 text") from None


def require_alike(traces: Sequence[Trace], but: Collection[str] = ()) -> None:
    """Refuse traces whose charges mean different things, and warn of any lesser difference."""
    first, *others = traces
    ours = _settings(first)
    for name in ours:
        other = next((one for one in others if _settings(one)[name] != ours[name]), None)
        if not other or name in but:
            continue
        difference = (
            f"{first.path} and {other.path} differ in their {name}"
            f" ({ours[name] or 'none'} and {_settings(other)[name] or 'none'})"
        )
        if name not in _HARMLESS:
            hint = "" if name == "persona" else f"; {_REPRICE}"
            raise InputError(f"{difference}, so they cannot be added up{hint}")
        warnings.warn(difference, stacklevel=2)


def _settings(trace: Trace) -> dict[str, object]:
    header = trace.header
    # Two names with one digest are the same chip. The names only make a better message.
    return {
        "profile": _Chip(header["profile"], header["digest"]),
        "persona": header.get("persona"),
        **{name: str(value) for name, value in trace.options.pricing.items()},
        "faults": header.get("faults") or None,
    }


@dataclass(frozen=True)
class _Chip:
    name: str = field(compare=False)
    digest: str

    def __str__(self) -> str:
        return f"{self.name} with the digest {self.digest:.15}"


def context_work(command: str, key: str) -> Work:
    """Return libtpms's work to load or save the context of a key or a session."""
    size, cipher, hashed = _CONTEXTS.get(key) or _CONTEXTS["rsa" if key[:3] == "rsa" else "p256"]
    sizes = (size, 14) if command == "TPM2_ContextLoad" else (14, size)
    return Work(command, *sizes, {"cipher_block": cipher, "hmac": 2, "sha512_block": hashed})


def with_swaps(records: Iterable[Record]) -> Iterator[Record]:
    """Yield the records with the swaps that their times hide, as Linux sends those."""
    added = 0
    for record in records:
        if not (record.swaps or added):
            yield record
            continue
        before, after = _swap_records(record.swaps or Swaps())
        for one in (*before, record, *after):
            idle_ms = record.idle_ms if one is (*before, record)[0] else 0.0
            place = {"seq": record.seq + added, "time": record.time, "idle_ms": idle_ms}
            yield msgspec.structs.replace(one, swaps=None, **place)
            added += 1
        added -= 1


@lru_cache(maxsize=256)
def _swap_records(swaps: Swaps) -> tuple[list[Record], list[Record]]:
    def free(work: Work) -> Record:
        sizes = {"in_bytes": work.in_bytes, "out_bytes": work.out_bytes, "ops": dict(work.ops)}
        times = dict.fromkeys(("seq", "time", "idle_ms", "charged_ms", "delivered_ms"), 0)
        fields = {"command": work.command, "rc": work.rc, "basis": "measured", "needs": {}}
        return msgspec.convert(sizes | times | fields, Record)

    after = [Work("TPM2_ContextSave", 14, 10, {}, rc=0x910)] * swaps.ended
    for key in swaps.saves:
        after.append(context_work("TPM2_ContextSave", key))
        after += [Work("TPM2_FlushContext", 14, 10, {})] * (key != "session")
    before = (context_work("TPM2_ContextLoad", key) for key in swaps.loads)
    return list(map(free, before)), list(map(free, after))


def start_of_driver(records: Iterable[Record]) -> float | None:
    """After the firmware's extends, Linux probes the TPM and then asks it for a self-test."""
    has_extended = False
    for before, record in pairwise(records):
        has_extended |= before.is_extend
        if has_extended and record.command == "TPM2_SelfTest":
            return (before if before.command == "TPM2_GetCapability" else record).time
    return None

"""Writes a trace for other programs, a command at a time."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import msgspec

from swtpm_timing._support.lifetime import is_being_written
from swtpm_timing._support.outfile import replacing, write_csv
from swtpm_timing.traces.reader import Record, Trace


class Writer:
    """Writes a trace a record at a time. `close` marks it as whole."""

    def __init__(self, file: TextIO, header: Mapping[str, Any]) -> None:
        self._file, self._count, self._closes = file, 0, header.get("closes")
        file.write(msgspec.json.encode(header).decode() + "\n")

    def add(self, record: Record) -> None:
        self._file.write(msgspec.json.encode(record).decode() + "\n")
        self._count += 1

    def close(self) -> None:
        self._file.write(_closing_line(self._count) if self._closes else "")


def write_trace(
    file: TextIO, header: Mapping[str, Any], records: Iterable[Record], is_whole: bool = True
) -> None:
    writer = Writer(file, header)
    for record in records:
        writer.add(record)
    if is_whole:
        writer.close()


def copy(source: Path, target: Path) -> None:
    """Make a private copy. That of a running TPM's trace is closed, since it is whole so far."""
    is_running = is_being_written(source)
    with source.open("rb") as lines, replacing(target, private=True) as file:
        count, last = -1, b""
        for line in lines:
            if is_running and not line.endswith(b"\n"):
                break
            file.buffer.write(line)
            count, last = count + 1, line
        has_ended = last.startswith(b'{"end":') or b'"last":true' in last
        if is_running and count >= 0 and not has_ended:
            file.write(_closing_line(count))


def _closing_line(count: int) -> str:
    return f'{{"end":{count}}}\n'


def to_csv(traces: Sequence[Trace], file: TextIO) -> None:
    """Of several traces, each row also names its own and that one's profile."""

    def row(record: Record) -> list[object]:
        ops = " ".join(f"{op}={count}" for op, count in record.ops.items())
        changed = record.changed and json.dumps(record.changed)
        needs = record.needs and msgspec.json.encode(record.needs).decode()
        swaps = record.swaps and msgspec.json.encode(record.swaps).decode()
        texts = {"ops": ops, "changed": changed, "needs": needs, "swaps": swaps}
        return list((msgspec.structs.asdict(record) | texts).values())

    more = ("trace", "profile") if traces[1:] else ()
    rows = (
        row(record) + [str(trace.path), trace.header["profile"]][: len(more)]
        for trace in traces
        for record in trace
    )
    write_csv(file, (*Record.__struct_fields__, *more), rows)


def to_perfetto(traces: Sequence[Trace], file: TextIO) -> None:
    """Write the Trace Event format, which ui.perfetto.dev and chrome://tracing open.

    One track shows the run as it happened. The other shows it as the chip would have run it: the
    same pauses, with each command as long as its charge. They differ in account mode.
    """
    starts = [next((one.time - one.idle_ms / 1000 for one in trace), math.inf) for trace in traces]
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    separator = "\n"
    for number, (trace, start) in enumerate(zip(traces, starts, strict=True), 1):
        title = f"TPM: {trace.header['profile']}" + (f", {trace.path.name}" if traces[1:] else "")
        for event in _events(trace, title, (start - min(starts)) * 1000):
            file.write(separator + json.dumps({"pid": number, **event}))
            separator = ",\n"
    file.write("\n]}\n")


def _events(trace: Trace, title: str, origin_ms: float) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    for track, name in ((1, "as charged"), (2, "as delivered")):
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
    clocks_ms = {1: origin_ms, 2: origin_ms}
    for record in trace:
        details = msgspec.to_builtins(record)
        for track, length_ms in (
            (1, record.charged_ms + record.stall_ms),
            (2, record.delivered_ms),
        ):
            start_ms = clocks_ms[track] + record.idle_ms
            clocks_ms[track] = start_ms + length_ms
            event = {"ph": "X", "tid": track, "name": record.command, "cat": record.basis}
            span = {"ts": round(start_ms * 1000, 3), "dur": round(length_ms * 1000, 3)}
            yield {**event, **span, "args": details}


FORMATS = {"csv": to_csv, "perfetto": to_perfetto}

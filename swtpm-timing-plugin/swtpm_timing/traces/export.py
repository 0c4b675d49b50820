"""Writes a trace for other programs, a command at a time."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

import msgspec

from swtpm_timing._support.outfile import write_csv
from swtpm_timing.traces.reader import Record, Trace


def write_trace(file: TextIO, header: Mapping[str, Any], records: Iterable[Record]) -> None:
    for line in itertools.chain([header], records):
        file.write(msgspec.json.encode(line).decode() + "\n")


def to_csv(trace: Trace, file: TextIO) -> None:
    def row(record: Record) -> list[object]:
        ops = " ".join(f"{op}={count}" for op, count in record.ops.items())
        changed = record.changed and json.dumps(record.changed)
        needs = record.needs and msgspec.json.encode(record.needs).decode()
        texts = {"ops": ops, "changed": changed, "needs": needs}
        return list((msgspec.structs.asdict(record) | texts).values())

    write_csv(file, Record.__struct_fields__, map(row, trace))


def to_perfetto(trace: Trace, file: TextIO) -> None:
    """Write the Trace Event format, which ui.perfetto.dev and chrome://tracing open.

    One track shows the run as it happened. The other shows it as the chip would have run it: the
    same pauses, with each command as long as its charge. They differ in account mode.
    """
    names: list[dict[str, Any]] = [
        {"name": "process_name", "args": {"name": f"TPM: {trace.header['profile']}"}},
        {"name": "thread_name", "tid": 1, "args": {"name": "as charged"}},
        {"name": "thread_name", "tid": 2, "args": {"name": "as delivered"}},
    ]
    file.write('{"displayTimeUnit":"ms","traceEvents":[\n')
    file.write(",\n".join(json.dumps({"ph": "M", "pid": 1, **name}) for name in names))
    clocks_ms = {1: 0.0, 2: 0.0}
    for record in trace:
        details = msgspec.to_builtins(record)
        for track, length_ms in (
            (1, record.charged_ms + record.stall_ms),
            (2, record.delivered_ms),
        ):
            start_ms = clocks_ms[track] + record.idle_ms
            clocks_ms[track] = start_ms + length_ms
            event = {"ph": "X", "pid": 1, "tid": track, "name": record.command, "cat": record.basis}
            span = {"ts": round(start_ms * 1000, 3), "dur": round(length_ms * 1000, 3)}
            file.write(",\n" + json.dumps({**event, **span, "args": details}))
    file.write("\n]}\n")


FORMATS = {"csv": to_csv, "perfetto": to_perfetto}

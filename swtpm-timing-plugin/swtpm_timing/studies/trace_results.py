"""Traces as the results of a study of one cell, so that they can be reported on and compared."""

import math
from collections.abc import Iterator, Sequence

from swtpm_timing import traces
from swtpm_timing.errors import InputError
from swtpm_timing.scenarios.definition import Value
from swtpm_timing.scenarios.results import Phase, Result
from swtpm_timing.studies.results import Cell, Finished, Manifest, Outcome, Results, Workload
from swtpm_timing.traces.settings import require_alike


def of_traces(found: Sequence[traces.Trace], name: str) -> Results:
    require_alike(found)
    header, options = found[0].header, found[0].options
    if len({trace.header["tpm_version"] for trace in found}) > 1:
        raise InputError("a report is of one TPM version: give the traces of 1.2, or those of 2.0")
    start, end = math.inf, 0.0

    def watched(trace: traces.Trace) -> Iterator[traces.Record]:
        nonlocal start, end
        for record in trace:
            start, end = min(start, record.time), max(end, record.time + record.delivered_ms / 1000)
            yield record

    names = [f"tpm {number + 1}" for number in range(len(found))] if found[1:] else ["tpm"]
    summaries = [traces.summarize(watched(trace)) for trace in found]
    tpm = traces.add_up(summaries)
    if not tpm.count:
        raise InputError(f"{found[0].path}: the trace holds no command")
    elapsed_ms = max((end - start) * 1000, *(one.delivered_ms for one in summaries))
    phase = Phase(
        name="all",
        kind="trusted",
        refusal=None,
        elapsed_ms=elapsed_ms,
        other_ms=max(0.0, elapsed_ms - tpm.delivered_ms),
        tpm=tpm,
        seqs={one: (1, own.count + 1) for one, own in zip(names, summaries, strict=True)},
        time=start,
    )
    version, profile, digest = header["tpm_version"], header["profile"], header["digest"]
    others: dict[str, Value] = {"persona": True} if "persona" in header else {}
    result = Result(
        "trace", version, profile, digest, options, {}, "", "", [phase], tpm, {}, others
    )
    cell = Cell("0" * 16, Workload("trace", version, {}), profile, digest, options, 1, others)
    outcome = Outcome(
        cell=cell, host="", finished_at="", versions=header.get("versions", {}), result=result
    )
    files = {one: trace.path for one, trace in zip(names, found, strict=True)}
    return Results(Manifest(name=name, cells=[cell]), [Finished(outcome, files)])

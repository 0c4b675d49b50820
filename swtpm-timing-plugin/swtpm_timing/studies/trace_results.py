"""Results from traces: a study of one cell, and the figures that older results lack."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import msgspec

from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.scenarios.definition import Value
from swtpm_timing.scenarios.results import Phase, Result
from swtpm_timing.studies.results import Cell, Finished, Manifest, Outcome, Results, Workload
from swtpm_timing.traces.reader import require_alike
from swtpm_timing.traces.repricing import with_means


def of_traces(found: Sequence[traces.Trace], name: str) -> Results:
    require_alike(found)
    header, options = found[0].header, found[0].options
    if len({trace.header["tpm_version"] for trace in found}) > 1:
        raise InputError("a report is of one TPM version: give the traces of 1.2, or those of 2.0")
    start, end = math.inf, 0.0

    def watched(records: Iterable[traces.Record]) -> Iterator[traces.Record]:
        nonlocal start, end
        for record in records:
            start, end = min(start, record.time), max(end, record.time + record.delivered_ms / 1000)
            yield record

    names = [f"tpm {number + 1}" for number in range(len(found))] if found[1:] else ["tpm"]
    summaries = []
    for trace in found:
        records = with_means(trace)
        summary = traces.summarize(watched(records or trace))
        summaries.append(replace(summary, has_means=records is not None))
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
    gaps = (f"{trace.path}: {gap}" for trace in found if (gap := trace.gap()))
    failures = dict(zip([cell.id], gaps, strict=False))
    return Results(Manifest(name=name, cells=[cell]), [Finished(outcome, files)], failures)


def by_phase(
    run: Finished, records: Mapping[str, Iterable[traces.Record]]
) -> Iterator[tuple[Phase, str, Iterator[traces.Record]]]:
    """Split each guest's records by phase. Read each part before asking for the next."""
    for guest, path in run.traces.items():
        rest, at = iter(records[guest]), 1
        for phase in run.result.phases:
            first, stop = phase.seqs.get(guest, (at, at))
            if not at <= first <= stop:
                raise InputError(f"{path.parent}: the phases' commands overlap")
            yield phase, guest, islice(chain(rest, _missing(path)), first - at, stop - at)
            at = stop


def _missing(path: Path) -> Iterator[traces.Record]:
    yield from ()
    raise InputError(f"{path}: commands are missing; delete its folder and run again")


def completed(results: Results) -> Results:
    """Work out from the traces the means, requests and refusals that older results lack.

    A cell whose traces are damaged, or whose means cannot be known, stays without `has_means`.
    """
    finished = []
    for run in results.finished:
        summaries = [run.tpm, *(phase.tpm for phase in run.result.phases if phase.tpm)]
        whole = run
        if not all(summary.has_means for summary in summaries):
            with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
                whole = _completed(run, [profiles.load(file) for file in results.profile_files])
        finished.append(whole)
    return replace(results, finished=finished)


def _completed(run: Finished, own: list[profiles.Profile]) -> Finished:
    found = {guest: traces.read(path) for guest, path in run.traces.items()}
    means = {guest: with_means(trace, own) for guest, trace in found.items()}
    parts: dict[int, list[traces.Summary]] = {id(phase): [] for phase in run.result.phases}
    for phase, guest, records in by_phase(run, {one: means[one] or found[one] for one in found}):
        summary = traces.summarize(records)
        parts[id(phase)].append(replace(summary, has_means=means[guest] is not None))
    phases, trusted = [], []
    for phase in run.result.phases:
        fresh = traces.add_up(parts[id(phase)])
        trusted += [fresh] if phase.kind == "trusted" else []
        units = [replace(unit, tpm=_filled(unit.tpm, fresh)) for unit in phase.units]
        phases.append(replace(phase, tpm=phase.tpm and _filled(phase.tpm, fresh), units=units))
    total = run.result.tpm and _filled(run.result.tpm, traces.add_up(trusted))
    result = replace(run.result, phases=phases, tpm=total)
    return replace(run, outcome=msgspec.structs.replace(run.outcome, result=result))


def _filled(stored: traces.Summary, fresh: traces.Summary) -> traces.Summary:
    """`stored` may be of only some of the commands of `fresh`, and then gets its share."""
    fresh_rows, rows = {row.command: row for row in fresh.commands}, []
    for row in stored.commands:
        whole = fresh_rows.get(row.command, row)
        share = row.charged_ms / whole.charged_ms if whole.charged_ms else row.count / whole.count
        refused = min(row.failed, whole.refused)
        rows.append(
            replace(
                row,
                expected_ms=whole.expected_ms * share,
                charged_low_ms=whole.charged_low_ms * share,
                charged_high_ms=whole.charged_high_ms * share,
                requests=max(1, row.count - min(row.failed, whole.count - whole.requests)),
                refused=refused,
                refused_for=whole.refused_for if refused else [],
            )
        )
    total = traces.add_up([replace(stored, commands=rows, has_means=fresh.has_means)])
    return replace(total, count=stored.count, charged_ms=stored.charged_ms)

"""Everything that a report says, as plain data. Its JSON is this; `text` and `page` show it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from swtpm_timing import profiles, traces
from swtpm_timing._support.messages import listing
from swtpm_timing.scenarios.boot_phases import CLOCK_ERROR
from swtpm_timing.studies import budgets, checks
from swtpm_timing.studies.checks import Check
from swtpm_timing.studies.reports import findings, series
from swtpm_timing.studies.reports.series import Series, Timeline
from swtpm_timing.studies.results import Cell, Finished, Results, Workload
from swtpm_timing.studies.trace_results import by_phase
from swtpm_timing.traces import add_up, repricing, savings
from swtpm_timing.traces.patterns import Patterns
from swtpm_timing.traces.repricing import PricedChip, Rank
from swtpm_timing.traces.savings import Finding
from swtpm_timing.traces.tally import Tally

FORMAT = 1

_MOST_CPU_WAIT_PERCENT = 5


@dataclass(frozen=True)
class Section:
    """One workload. The ranking is of the first run under the profile `ranked_from`."""

    workload: Workload
    series: list[Series]
    findings: list[Finding]
    ranking: list[Rank]
    ranked_from: str | None
    main_cost: str | None = None  # if no finding explains most of the time
    counted_phase: str | None = None  # the first that says how many operations it did
    ceilings: dict[str, Rank] = field(default_factory=dict)  # one of those operations, by chip


@dataclass(frozen=True)
class Provenance:
    """What a rerun of one cell needs, and the total that it should give."""

    cell: Cell
    charged_ms: float | None
    image_digest: str
    accelerator: str
    host: str
    finished_at: str
    versions: dict[str, str]


@dataclass(frozen=True)
class Report:
    name: str
    notes: list[str]
    checks: list[Check]
    workloads: list[Section]
    cells: list[Provenance]
    timelines: dict[tuple[Workload, str], Timeline]  # of each series' first run; not in the JSON

    def as_json(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if name != "timelines"}
        return {"format": FORMAT, **msgspec.to_builtins(shown)}


def build(results: Results) -> Report:
    timed = [run.cell for run in results.finished if run.cell.profile]
    versions = {cell.workload.tpm_version for cell in timed}
    own = map(profiles.load, results.profile_files)
    named = {cell.profile or "" for cell in timed}
    chips = repricing.chips(versions, timed[0].options.scale, named, own) if timed else {}
    timelines = {key: Timeline(runs[0].result.phases) for key, runs in results.series().items()}
    by_workload: dict[Workload, list[Finished]] = {}
    for run in results.finished:
        by_workload.setdefault(run.cell.workload, []).append(run)
    return Report(
        name=results.manifest.name,
        notes=list(_notes(results, chips)),
        checks=checks.completeness(results) + budgets.check(results),
        workloads=[_section(runs, chips, timelines) for runs in by_workload.values()],
        cells=[_provenance(run) for run in results.finished],
        timelines=timelines,
    )


def _section(
    runs: list[Finished],
    chips: dict[str, PricedChip],
    timelines: dict[tuple[Workload, str], Timeline],
) -> Section:
    workload = runs[0].cell.workload
    groups: dict[str | None, list[Finished]] = {}
    for run in sorted(runs, key=lambda run: run.cell.profile is not None):
        groups.setdefault(run.cell.profile, []).append(run)
    rows = [series.summarize(own, groups.get(None, [])) for own in groups.values()]
    names = [name for name in groups if name]
    if not names:
        return Section(workload, rows, [], [], None)

    timed = [run for name in names for run in groups[name]]
    read = [
        patterns_of(run, timelines[workload, name] if run is groups[name][0] else None)
        for name in names
        for run in groups[name]
    ]
    tallies = [one.tally for one in read]
    first = tallies[0]
    ranks = repricing.rank(first.works(), workload.tpm_version, chips.values())
    studied = [chips[name] for name in names if name in chips]
    # Savings are for the slowest chip. A study of `instant` alone names none, and gets the median.
    slowest = sorted(studied, key=lambda chip: -chip.mean_ms(first.works()))
    examples = slowest or [chips[rank.profile] for rank in ranks[len(ranks) // 2 :][:1]]
    # Under a persona the run adapted to its chip, which says nothing of how it would on another.
    is_adapted = timed[0].cell.other_options.get("persona")
    others = [chips[r.profile] for r in ranks if r.profile not in names and not is_adapted]
    first_of = {run.cell.profile: one for run, one in reversed([*zip(timed, tallies, strict=True)])}
    saved, main_cost = [], None
    for chip in examples[:1]:
        name = chip.profile.name
        patterns = read[timed.index(groups.get(name, timed)[0])]
        saved = savings.savings(patterns, chip)
        main_cost = savings.main_cost(patterns, chip, saved)
    found = [
        *(one for chip in studied for one in findings.lacking(first_of[chip.profile.name], chip)),
        *saved,
        *findings.ima(rows),
        *findings.time_outs(ranks, workload.tpm_version, names),
        *findings.refusals([(c, first_of.get(c.profile.name, first)) for c in studied + others]),
        *findings.variation(timed, tallies),
        *findings.idle_time(first, studied),
    ]
    counted = _one_operation(timed[0], chips)
    found = savings.largest_first(found)
    return Section(workload, rows, found, ranks, names[0], main_cost, *counted)


def _one_operation(
    run: Finished, chips: dict[str, PricedChip]
) -> tuple[str | None, dict[str, Rank]]:
    """Price the first phase that counts its operations on every chip, and divide."""
    phase = next(
        (one for one in run.result.phases if one.operations and one.kind == "trusted"), None
    )
    if not (phase and phase.operations):
        return None, {}
    tally, found = Tally(), {guest: traces.read(path) for guest, path in run.traces.items()}
    for other, guest, records in by_phase(run, found):
        (tally if other is phase else Tally()).add(records, guest)
    works = [(work, count / phase.operations) for work, count in tally.works()]
    ranks = repricing.rank(works, run.cell.workload.tpm_version, chips.values())
    return phase.name, {one.profile: one for one in ranks}


def patterns_of(run: Finished, timeline: Timeline | None = None) -> Patterns:
    """Read the commands of the trusted phases, and show the timeline those of all phases."""
    patterns = Patterns()
    found = {guest: traces.read(path) for guest, path in run.traces.items()}
    for phase, guest, records in by_phase(run, found):
        taker = patterns if phase.kind == "trusted" else Patterns()
        taker.add(timeline.adding(guest, records) if timeline else records, guest, phase.name)
    return patterns


def _provenance(run: Finished) -> Provenance:
    outcome, result = run.outcome, run.result
    return Provenance(
        cell=run.cell,
        charged_ms=result.tpm.charged_ms if result.tpm else None,
        image_digest=result.image_digest,
        accelerator=result.accelerator,
        host=outcome.host,
        finished_at=outcome.finished_at,
        versions=outcome.versions,
    )


def _notes(results: Results, chips: dict[str, PricedChip]) -> Iterator[str]:
    runs = results.finished
    if results.unfinished:
        yield f"Only {len(runs)} of the study's {len(results.manifest.cells)} cells are finished."
    if any(run.result.accelerator == "tcg" for run in runs):
        yield (
            "The guest's CPU was emulated (TCG). Time outside the TPM is many times longer than on"
            " real hardware; the charged time is not affected."
        )
    if any(run.result.accelerator == "kvm" for run in runs):
        yield "The guest ran on the host's CPU (KVM)."
    yield from _notes_on_options(runs)
    yield from _next_measurement(runs)
    if errors_ms := [float(ms) for run in runs if (ms := run.result.metrics.get(CLOCK_ERROR))]:
        yield (
            f"The guest's clock was lined up with the trace to within {max(errors_ms):.0f} ms."
            " Which unit sent a command is inferred from systemd's journal."
        )
    if (jobs := max((run.outcome.jobs for run in runs), default=1)) > 1:
        yield _note_on_jobs(runs, jobs)
    if len(hosts := sorted({run.outcome.host for run in runs})) > 1:
        yield (
            f"The cells ran on {listing(hosts)}. Charged times compare across hosts; elapsed times"
            " and overheads only as far as the hosts are alike."
        )
    elif len({(run.cell.workload, run.result.image_digest) for run in runs}) > len(
        {run.cell.workload for run in runs}
    ):
        yield "A guest's image was rebuilt during the study, so its cells did not all start alike."
    digests = {run.cell.profile: run.cell.profile_digest for run in runs}
    for name, chip in chips.items():
        if name in digests and digests[name] != profiles.digest(chip.profile):
            yield f"{name} has changed since the run. The ranking and findings use it as it is now."


def _note_on_jobs(runs: list[Finished], jobs: int) -> str:
    stalled = max(run.outcome.cpu_wait_percent or 0 for run in runs)
    is_known = all(run.outcome.cpu_wait_percent is not None for run in runs)
    start = f"Up to {jobs} cells ran at once, which changes no command's charge."
    if is_known and stalled <= _MOST_CPU_WAIT_PERCENT:
        return f"{start} They seldom waited for a CPU, so elapsed times can be compared."
    cause = (
        f"Processes waited for a CPU for up to {stalled:.0f}% of a cell's time"
        if is_known
        else "This host does not say how long they waited for a CPU"
    )
    return f"{start} {cause}, so do not compare elapsed times or overheads."


def _next_measurement(runs: list[Finished]) -> Iterator[str]:
    """Name the one unmeasured command of one chip that makes up most of that chip's range."""
    timed = [run for run in runs if run.cell.profile]
    candidates = []
    for name in dict.fromkeys(run.cell.profile for run in timed):
        total = add_up(run.tpm for run in timed if run.cell.profile == name)
        for row in total.commands:
            if row.basis != "measured" and (width_ms := row.charged_high_ms - row.charged_low_ms):
                share = width_ms / (total.charged_high_ms - total.charged_low_ms)
                candidates.append((width_ms, share, row.command, name))
    if candidates:
        _, share, command, name = max(candidates)
        yield (
            f"To narrow the range most, measure {command} on {name}: it makes up {share:.0%} of"
            " that chip's range. `swtpm-timing calibrate` measures a real chip."
        )


def _notes_on_options(runs: list[Finished]) -> Iterator[str]:
    timed = [run for run in runs if run.cell.profile]
    if not timed:
        return
    options = timed[0].cell.options
    if timed[0].cell.other_options.get("persona"):
        yield "Each chip had its persona, so the software met only what that chip has."
    if options.scale != 1:
        yield f"Every charge is multiplied by {options.scale:g}."
    if options.variance != "sampled":
        yield f"Every command was charged its {options.variance} time."
    if options.mode == "account":
        yield (
            "In account mode nothing waited. The time elapsed is worked out, as the time seen plus"
            " the time charged, and shows no time-out, retry or race. A scenario's own metrics"
            " leave the charges out."
        )
    charged = [run.tpm for run in timed if run.tpm.charged_ms and options.mode == "delay"]
    if late := sum(tpm.late for tpm in charged):
        yield (
            f"{late} of {sum(tpm.count for tpm in charged)} replies came over 1 ms late, because"
            " the host was busy or slower than the chip. That lengthens the time elapsed, but not"
            " the time charged."
        )
    if interrupted := sum(run.tpm.interrupted for run in timed):
        yield f"{interrupted} waits were cut short by a control message or a closed socket."
    if all(run.cell.repeat == 1 for run in timed):
        yield "One repeat gives no confidence interval."

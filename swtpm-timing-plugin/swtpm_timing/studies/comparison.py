"""Did the TPM's work grow between two runs of a study?

Only counts and charged time are compared, on repeats that had the same seed. Neither depends on the
host or its load, so a difference is the workload's.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from swtpm_timing.errors import InputError
from swtpm_timing.studies import budgets, checks
from swtpm_timing.studies.checks import Check, Verdict
from swtpm_timing.studies.results import Finished, Results, Tolerance
from swtpm_timing.traces import add_up

FORMAT = 1

_NAME = "regression check"
_ALLOWED = "; to allow that, put may_be_missing = true under [tolerance]"
_ROUNDING_MS = 0.001


@dataclass(frozen=True)
class Change:
    """One command, or all together if `command` is None. Figures are means over the repeats."""

    subject: str
    command: str | None
    old_count: float
    new_count: float
    old_charged_ms: float
    new_charged_ms: float
    regression: bool

    def __str__(self) -> str:
        return (
            f"{self.command or 'all commands'}: {self.old_count:g} -> {self.new_count:g} calls, "
            f"{self.old_charged_ms:.1f} -> {self.new_charged_ms:.1f} ms"
        )


@dataclass(frozen=True)
class Growth:
    """A phase of a workload that regressed, with more commands or time than before.

    `unit` is the one of systemd's that grew most, if it is a phase of a boot.
    """

    subject: str
    phase: str
    unit: str | None
    more_count: float
    more_charged_ms: float

    def __str__(self) -> str:
        unit = f" ({self.unit})" if self.unit else ""
        more = f"{self.more_count:+g} calls, {self.more_charged_ms:+.1f} ms"
        return f"in the phase {self.phase}{unit}: {more}"


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    checks: list[Check]
    phases: list[Growth]


def compare(old: Results, new: Results) -> Comparison:
    """Compare under NEW's tolerance, and hold NEW to its budgets."""
    before, after = old.series(), new.series()
    if not before.keys() & after.keys() and not new.unfinished:
        raise InputError(
            "OLD and NEW share no finished workload and profile: run one study file for both"
        )
    changes: list[Change] = []
    phases: list[Growth] = []
    verdicts = checks.completeness(new)
    verdicts += [
        replace(c, name=f"in OLD, {c.name}") for c in checks.failed(checks.completeness(old))
    ]
    missing: Verdict = "skipped" if new.manifest.tolerance.may_be_missing else "failed"
    for key in after | before:
        subject = f"{key[0]} on {key[1]}"
        if key not in before or key not in after:
            cause = f"only {'OLD' if key in before else 'NEW'} has results for it"
            verdicts.append(Check(subject, _NAME, missing, cause + _ALLOWED))
            continue
        total, *commands = _changes(subject, before[key], after[key], new.manifest.tolerance)
        for cause in _unseen(before[key], after[key]):
            verdicts.append(Check(subject, "both ran alike", missing, cause + _ALLOWED))
        changes += [total, *commands]
        grown = _growths(subject, before[key], after[key]) if total.regression else []
        phases += grown
        detail = "; ".join(map(str, [*(one for one in commands if one.regression), *grown, total]))
        verdicts.append(Check(subject, _NAME, "failed" if total.regression else "passed", detail))
    return Comparison(changes, verdicts + budgets.check(new), phases)


def _growths(subject: str, old: list[Finished], new: list[Finished]) -> list[Growth]:
    """Return the phases that grew, the most first. A run of one phase has nothing to tell apart."""
    counts: defaultdict[str, float] = defaultdict(float)
    times_ms: defaultdict[str, float] = defaultdict(float)
    units_ms: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sign, runs in zip((-1, 1), _paired(subject, old, new), strict=True):
        weight = sign / len(runs)
        for phase in (one for run in runs for one in run.result.phases):
            if phase.kind == "trusted" and phase.tpm:
                counts[phase.name] += weight * phase.tpm.count
                times_ms[phase.name] += weight * phase.tpm.charged_ms
                for unit in phase.units:
                    units_ms[phase.name][unit.name or ""] += weight * unit.tpm.charged_ms
    growths = []
    for name in sorted(times_ms, key=lambda name: -times_ms[name]):
        count, ms, units = round(counts[name], 6), round(times_ms[name], 6), units_ms[name]
        if len(times_ms) > 1 and (count > 0 or ms > _ROUNDING_MS):
            most = max(units, key=units.__getitem__, default=None)
            growths.append(Growth(subject, name, most or None, count, ms))
    return growths


def _unseen(old: list[Finished], new: list[Finished]) -> Iterator[str]:
    """Yield what the comparison leaves out, or what would pass in it for a saving."""
    olds, news = ({run.cell.options.seed: run for run in runs} for runs in (old, new))
    for seed in sorted(olds.keys() ^ news.keys()):
        yield f"only {'OLD' if seed in olds else 'NEW'} has the repeat with the seed {seed}"
    always = set.intersection(*map(_trusted_phases, old))
    for phase in sorted({name for run in new for name in always - _trusted_phases(run)}):
        yield f"NEW lacks the phase {phase!r}, or no longer counts it"
    if all(run.tpm.count for run in old) and not all(run.tpm.count for run in new):
        yield "NEW sent its TPM no command at all"


def _trusted_phases(run: Finished) -> set[str]:
    return {phase.name for phase in run.result.phases if phase.kind == "trusted"}


def _changes(
    subject: str, old: list[Finished], new: list[Finished], tolerance: Tolerance
) -> list[Change]:
    """Return the total, and then each command that differs, from the largest growth down."""
    old, new = _paired(subject, old, new)
    names = sorted({row.command for run in (*old, *new) for row in run.tpm.commands})
    total, *rows = [_change(subject, name, old, new, tolerance) for name in (None, *names)]
    # Replacing an expensive command by several cheap ones is no regression.
    gain = total.new_charged_ms < total.old_charged_ms * (1 - tolerance.charged_percent / 100)
    rows = [
        replace(row, regression=row.regression and not gain)
        for row in sorted(rows, key=lambda row: row.old_charged_ms - row.new_charged_ms)
        if row.old_count != row.new_count
        or abs(row.old_charged_ms - row.new_charged_ms) > _ROUNDING_MS
    ]
    return [replace(total, regression=any(row.regression for row in rows)), *rows]


def _paired(
    subject: str, old: list[Finished], new: list[Finished]
) -> tuple[list[Finished], list[Finished]]:
    a, b = old[0].cell, new[0].cell
    seeds = {run.cell.options.seed for run in old} & {run.cell.options.seed for run in new}
    for what, same in (
        ("seeds", bool(seeds)),
        ("scales", a.options.scale == b.options.scale),
        ("variances", a.options.variance == b.options.variance),
        ("options", a.other_options == b.other_options),
        ("releases of the profile", a.profile_digest == b.profile_digest),
    ):
        if not same:
            raise InputError(f"{subject}: OLD and NEW ran with different {what}; run OLD again")
    return (
        [run for run in old if run.cell.options.seed in seeds],
        [run for run in new if run.cell.options.seed in seeds],
    )


def _change(
    subject: str,
    command: str | None,
    old: Sequence[Finished],
    new: Sequence[Finished],
    tolerance: Tolerance,
) -> Change:
    old_counts, old_ms = _counts_and_time(command, old)
    new_counts, new_ms = _counts_and_time(command, new)
    old_count, new_count = fmean(old_counts), fmean(new_counts)
    # Where OLD's own repeats disagree, NEW may go as far as the highest of them.
    allowed_count = max(old_counts) * (1 + tolerance.count_percent / 100)
    room = max(old_counts) / old_count if old_count else 1
    allowed_ms = old_ms * room * (1 + tolerance.charged_percent / 100) + _ROUNDING_MS
    grew = new_count > allowed_count or new_ms > allowed_ms
    return Change(subject, command, old_count, new_count, old_ms, new_ms, grew)


def _counts_and_time(command: str | None, runs: Sequence[Finished]) -> tuple[list[int], float]:
    """Return each repeat's count, and the mean charged time."""
    totals = [add_up([run.tpm], command) for run in runs]
    return [one.count for one in totals], round(fmean(one.charged_ms for one in totals), 6)

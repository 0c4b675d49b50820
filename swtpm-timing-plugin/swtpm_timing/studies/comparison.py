"""Did the TPM's work grow between two runs of a study?

Only counts and mean times are compared. Neither depends on a seed, the host or its load, so a
difference is the workload's.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from swtpm_timing import traces
from swtpm_timing.errors import InputError
from swtpm_timing.studies import budgets, checks
from swtpm_timing.studies.checks import Check, Verdict
from swtpm_timing.studies.results import Finished, Results, Tolerance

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
    packages: dict[str, tuple[str | None, str | None]]  # whose versions differ: OLD's, and NEW's


def compare(old: Results, new: Results) -> Comparison:
    """Compare under NEW's tolerance, and hold NEW to its budgets."""
    before, after = old.series(), new.series()
    if not before.keys() & after.keys() and not new.unfinished:
        raise InputError(
            "OLD and NEW share no finished workload and profile: run one study file for both"
        )
    changes: list[Change] = []
    phases: list[Growth] = []
    packages = {}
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
        for cause in _missing_data(before[key], after[key]):
            verdicts.append(Check(subject, "both ran alike", missing, cause + _ALLOWED))
        pair = _paired(subject, before[key], after[key])
        (total, *commands), grown = _judge(subject, *pair, new.manifest.tolerance)
        was, now = (runs[0].packages for runs in pair)
        for name in sorted(was | now) if was and now else ():
            if was.get(name) != now.get(name):
                packages[name] = was.get(name), now.get(name)
        changes += [total, *commands]
        phases += grown
        detail = "; ".join(map(str, [*(one for one in commands if one.regression), *grown, total]))
        verdicts.append(Check(subject, _NAME, "failed" if total.regression else "passed", detail))
    return Comparison(changes, verdicts + budgets.check(new), phases, packages)


class _Means:
    """One side's trusted phases, as means over its repeats. The command None stands for all."""

    def __init__(self, runs: list[Finished]) -> None:
        self.counts: defaultdict[str | None, float] = defaultdict(float)
        self.highest_counts: Counter[str] = Counter()
        self.ms: defaultdict[str | None, float] = defaultdict(float)
        self.phase_counts: defaultdict[str, float] = defaultdict(float)
        self.phase_ms: defaultdict[tuple[str, str | None], float] = defaultdict(float)
        self.unit_ms: defaultdict[tuple[str, str], float] = defaultdict(float)
        for run in runs:
            self.highest_counts |= Counter({row.command: row.requests for row in run.tpm.commands})
            for phase in (one for one in run.result.phases if one.kind == "trusted"):
                for row in phase.tpm.commands if phase.tpm else ():
                    self.phase_counts[phase.name] += row.requests / len(runs)
                    for command in (None, row.command):
                        self.counts[command] += row.requests / len(runs)
                        self.ms[command] += row.expected_ms / len(runs)
                        self.phase_ms[phase.name, command] += row.expected_ms / len(runs)
                for unit in phase.units:
                    self.unit_ms[phase.name, unit.name or ""] += unit.tpm.expected_ms / len(runs)


def _judge(
    subject: str, old_runs: list[Finished], new_runs: list[Finished], tolerance: Tolerance
) -> tuple[list[Change], list[Growth]]:
    """Return the total and then each command that differs, and the phases that grew."""
    old, new = _Means(old_runs), _Means(new_runs)
    names = sorted(
        old.highest_counts | new.highest_counts, key=lambda c: (old.ms[c] - new.ms[c], c)
    )
    most = 1 + tolerance.count_percent / 100
    worse = {name for name in names if round(new.counts[name], 6) > old.highest_counts[name] * most}
    worse |= _slower(old, new, names, tolerance.charged_percent / 100)
    # Replacing an expensive command by several cheap ones is no regression.
    if new.ms[None] < old.ms[None] * (1 - tolerance.charged_percent / 100) - _ROUNDING_MS:
        worse.clear()
    changes = []
    for name in (None, *names):
        figures = old.counts[name], new.counts[name], old.ms[name], new.ms[name]
        old_count, new_count, old_ms, new_ms = (round(one, 6) for one in figures)
        if name is None or old_count != new_count or abs(old_ms - new_ms) > _ROUNDING_MS:
            regression = name in worse if name else bool(worse)
            changes.append(Change(subject, name, old_count, new_count, old_ms, new_ms, regression))
    # A run of one phase has nothing to tell apart.
    has_phases = len(set().union(*map(_trusted_phases, old_runs + new_runs))) > 1
    return changes, _growths(subject, old, new) if worse and has_phases else []


def _slower(old: _Means, new: _Means, names: list[str], share: float) -> set[str]:
    """Return the commands that made a phase slower, by more than this share of its total."""
    # Where OLD's own repeats disagree on a count, NEW may take the time of the highest.
    room = {c: old.highest_counts[c] / old.counts[c] if old.counts[c] else 1 for c in names}
    in_run = {c: new.ms[c] - old.ms[c] * room[c] for c in names}
    slower = set()
    for phase in new.phase_counts:
        allowed_ms = old.phase_ms[phase, None] * share + _ROUNDING_MS
        here = {c: new.phase_ms[phase, c] - old.phase_ms[phase, c] * room[c] for c in names}
        # Work that only moved here from another phase adds nothing to the run.
        if min(sum(here.values()), sum(in_run.values())) > allowed_ms:
            added = {c: min(here[c], in_run[c]) for c in names}
            slower |= {c for c in names if added[c] > allowed_ms} or {
                max(added, key=added.__getitem__)
            }
    return slower


def _growths(subject: str, old: _Means, new: _Means) -> list[Growth]:
    growths = []
    for name, new_count in new.phase_counts.items():
        count = round(new_count - old.phase_counts[name], 6)
        ms = round(new.phase_ms[name, None] - old.phase_ms[name, None], 6)
        units = {
            key[1]: own - old.unit_ms[key] for key, own in new.unit_ms.items() if key[0] == name
        }
        if count > 0 or ms > _ROUNDING_MS:
            most = max(units, key=units.__getitem__, default=None)
            growths.append(Growth(subject, name, most or None, count, ms))
    return sorted(growths, key=lambda growth: -growth.more_charged_ms)


def _missing_data(old: list[Finished], new: list[Finished]) -> Iterator[str]:
    """Yield what only one side has, and missing data that looks like a speed-up."""
    olds, news = ({run.cell.repeat for run in runs} for runs in (old, new))
    for repeat in sorted(olds ^ news):
        yield f"only {'OLD' if repeat in olds else 'NEW'} has repeat {repeat}"
    always = set.intersection(*map(_trusted_phases, old))
    for phase in sorted({name for run in new for name in always - _trusted_phases(run)}):
        yield f"NEW lacks the phase {phase!r}, or no longer counts it"
    if all(run.tpm.count for run in old) and not all(run.tpm.count for run in new):
        yield "NEW sent its TPM no command at all"


def _trusted_phases(run: Finished) -> set[str]:
    return {phase.name for phase in run.result.phases if phase.kind == "trusted"}


def _paired(
    subject: str, old: list[Finished], new: list[Finished]
) -> tuple[list[Finished], list[Finished]]:
    """Return the repeats that both have. Refuse runs whose times mean different things."""
    a, b = old[0].cell, new[0].cell
    if bool(a.options.persona) != bool(b.options.persona):
        has, lacks = ("OLD", "NEW") if a.options.persona else ("NEW", "OLD")
        raise InputError(
            f"{subject}: {has} ran with the chip's persona and {lacks} without it, as release 0.1.0"
            f" did by default. Run {lacks} again with it, or {has} with persona = false"
        )
    repeats = {run.cell.repeat for run in old} & {run.cell.repeat for run in new}
    for what, same in (
        ("repeats finished", bool(repeats)),
        ("scales", a.options.scale == b.options.scale),
        ("options", a.other_options == b.other_options),
        ("releases of the profile", a.profile_digest == b.profile_digest),
        ("releases of the persona", len(_personas([old[0], new[0]])) <= 1),
    ):
        if not same:
            raise InputError(f"{subject}: OLD and NEW ran with different {what}; run OLD again")
    return (
        [run for run in old if run.cell.repeat in repeats],
        [run for run in new if run.cell.repeat in repeats],
    )


def _personas(runs: list[Finished]) -> set[str | None]:
    digests = set()
    for path in (path for run in runs for path in run.traces.values()):
        with suppress(InputError):  # A damaged trace fails a check of its own.
            digests.add(traces.read(path).header.get("persona"))
    return digests

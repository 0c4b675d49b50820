"""Holds a study's results to its budgets. Every repeat must keep them."""

from collections.abc import Iterator

from swtpm_timing.errors import suggestion
from swtpm_timing.studies.checks import Check
from swtpm_timing.studies.results import Budget, Finished, Results
from swtpm_timing.traces import Summary, add_up


def check(results: Results) -> list[Check]:
    checks: list[Check] = []
    series = results.series()
    for budget in results.manifest.budgets:
        covered = {key: runs for key, runs in series.items() if budget.covers(runs[0].cell)}
        phases = {key: _phases(runs) for key, runs in covered.items()}
        fitting = [key for key in covered if budget.phase in (None, *phases[key])]
        for workload, profile in fitting:
            checks += _checks(budget, f"{workload} on {profile}", covered[workload, profile])
        if budget.phase and covered and not fitting:
            hint = suggestion(budget.phase, set().union(*phases.values()))
            cause = f"no run has a phase {budget.phase!r}{hint}"
            checks.append(Check(results.manifest.name, _title(budget, "phase"), "failed", cause))
    return checks


def _phases(runs: list[Finished]) -> set[str]:
    return {phase.name for run in runs for phase in run.result.phases}


def _title(budget: Budget, quantity: str) -> str:
    phase = f" in {budget.phase}" if budget.phase else ""
    return f"budget: {quantity} of {budget.command or 'all commands'}{phase}"


def _checks(budget: Budget, subject: str, runs: list[Finished]) -> Iterator[Check]:
    spent = [_spent(budget, run) for run in runs]
    for quantity, unit, worst, limit in (
        ("count", "", max(one.count for one in spent), budget.max_count),
        ("charged time", " ms", max(one.charged_ms for one in spent), budget.max_charged_ms),
    ):
        if limit is not None:
            relation = "within" if worst <= limit else "over"
            detail = f"{round(worst, 3):.10g}{unit}, {relation} the budget of {limit:.10g}{unit}"
            name = _title(budget, quantity)
            yield Check(subject, name, "passed" if worst <= limit else "failed", detail)


def _spent(budget: Budget, run: Finished) -> Summary:
    summaries = [run.tpm]
    if budget.phase:
        summaries = [one.tpm for one in run.result.phases if one.name == budget.phase and one.tpm]
    return add_up(summaries, budget.command)

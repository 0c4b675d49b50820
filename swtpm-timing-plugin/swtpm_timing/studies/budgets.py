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
        if not covered and not results.unfinished:
            cause = "no cell of the results is one that it covers"
            checks.append(Check(results.manifest.name, _title(budget, "cells"), "failed", cause))
        if (
            (budget.phase or budget.unit)
            and covered
            and not any(_spent(budget, r) for rs in covered.values() for r in rs)
        ):
            phases = [one for runs in covered.values() for r in runs for one in r.result.phases]
            units = {unit.name or "" for phase in phases for unit in phase.units}
            known = units if budget.unit else {phase.name for phase in phases}
            hint = suggestion(budget.unit or budget.phase or "", known)
            cause = f"no run has a {_place(budget)}{hint}"
            checks.append(_missing(budget, results.manifest.name, "phase", cause))
            continue
        for (workload, profile), runs in covered.items():
            checks += _checks(budget, f"{workload} on {profile}", runs)
    return checks


def _missing(budget: Budget, subject: str, what: str, cause: str) -> Check:
    return Check(
        subject, _title(budget, what), "skipped" if budget.may_be_missing else "failed", cause
    )


def _place(budget: Budget) -> str:
    return f"unit {budget.unit!r} that used the TPM" if budget.unit else f"phase {budget.phase!r}"


def _title(budget: Budget, quantity: str) -> str:
    phase = "".join(f" in {place}" for place in (budget.unit, budget.phase) if place)
    return f"budget: {quantity} of {budget.command or 'all commands'}{phase}"


def _checks(budget: Budget, subject: str, runs: list[Finished]) -> Iterator[Check]:
    for run in runs:
        allowed = "; to allow that, give the budget may_be_missing = true"
        if not _spent(budget, run):
            cause = f"repeat {run.cell.repeat} has no {_place(budget)}{allowed}"
            yield _missing(budget, subject, "phase", cause)
        elif (
            not any(phase.tpm and phase.tpm.count for phase in run.result.phases)
            and budget.max_count != 0
        ):
            cause = f"repeat {run.cell.repeat} sent its TPM no command at all{allowed}"
            yield _missing(budget, subject, "use", cause)
    if not (spent := [one for run in runs for one in _spent(budget, run)]):
        return
    for quantity, unit, worst, limit in (
        ("count", "", max(one.count for one in spent), budget.max_count),
        ("charged time", " ms", max(one.charged_ms for one in spent), budget.max_charged_ms),
    ):
        if limit is not None:
            relation = "within" if worst <= limit else "over"
            detail = f"{round(worst, 3):.10g}{unit}, {relation} the budget of {limit:.10g}{unit}"
            name = _title(budget, quantity)
            yield Check(subject, name, "passed" if worst <= limit else "failed", detail)


def _spent(budget: Budget, run: Finished) -> list[Summary]:
    """Return what counts against the budget: the whole run, or each time that its phase ran."""
    phases = [one for one in run.result.phases if not budget.phase or budget.names(one.name)]
    summaries = [one.tpm for one in phases if one.tpm] if budget.phase else [run.tpm]
    if budget.unit:
        own = [unit.tpm for one in phases for unit in one.units if unit.may_be(budget.unit)]
        summaries = [add_up(own)] if own else []
    return [add_up([one], budget.command) for one in summaries]

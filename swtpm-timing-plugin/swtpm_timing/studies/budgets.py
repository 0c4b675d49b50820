"""Reads a study's budgets, and holds its results to them. Every repeat must keep them."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from swtpm_timing._support.formats import Table
from swtpm_timing.errors import suggestion
from swtpm_timing.launch import extension_files
from swtpm_timing.pricing import COMMANDS, spelling_of, version_of
from swtpm_timing.scenarios.runner import Plan
from swtpm_timing.studies.checks import Check, Verdict
from swtpm_timing.studies.results import Budget, Cell, Finished, Results
from swtpm_timing.traces import Summary, add_up

_OF_COMMANDS = ("phase", "unit", "command", "max_charged_ms", "max_count", "min_per_second")


def read_budget(where: Table, planned: Sequence[tuple[Cell, Plan]]) -> Budget:
    """Refuse a budget that could never be broken, because it covers nothing."""
    where.allow_only(Budget.__struct_fields__)
    cells = [cell for cell, _ in planned]
    budget = Budget(
        scenario=_one_of(where, "scenario", {cell.workload.scenario for cell in cells}),
        profile=_one_of(where, "profile", {cell.profile for cell in cells if cell.profile}),
        phase=where.optional_text("phase"),
        unit=where.optional_text("unit"),
        max_charged_ms=where.optional_number("max_charged_ms"),
        max_count=where.count("max_count") if "max_count" in where else None,
        may_be_missing=where.flag("may_be_missing", default=False),
        min_per_second=where.optional_number("min_per_second"),
        metric=where.optional_text("metric"),
        min_value=where.optional_number("min_value"),
        max_value=where.optional_number("max_value"),
    )
    of_commands = [key for key in _OF_COMMANDS if key in where]
    if budget.metric and of_commands:
        raise where.error(of_commands[0], "cannot go with metric; give it a budget of its own")
    if bool(budget.metric) != ("min_value" in where or "max_value" in where):
        raise where.error("metric", "goes together with min_value, max_value or both")
    if not budget.metric and not any(key.startswith(("max_", "min_")) for key in of_commands):
        needs = "missing; a budget needs this, max_count, min_per_second or a metric"
        raise where.error("max_charged_ms", needs)
    if "min_per_second" in where and (not budget.phase or "command" in where or budget.unit):
        raise where.error(
            "min_per_second", "is for a whole phase: name one, and no command or unit"
        )
    plans = [plan for cell, plan in planned if budget.covers(cell)]
    if not plans:
        raise where.error("profile", f"{budget.scenario} does not run on {budget.profile}")
    return replace(budget, command=_command(where, plans)) if "command" in where else budget


def _command(where: Table, plans: Sequence[Plan]) -> str | None:
    if command := spelling_of(where.text("command").strip()):
        if all(plan.tpm_version != version_of(command) for plan in plans):
            raise where.error("command", f"TPM {plans[0].tpm_version} has no {command}")
        return command
    needs = {(plan.scenario.extensions.get(plan.tpm_version), plan.tpm_version) for plan in plans}
    added = (extension_files.commands(names, version) for names, version in needs if names)
    return _one_of(where, "command", set(COMMANDS).union(*added))


def _one_of(where: Table, key: str, known: set[str]) -> str | None:
    value = where.optional_text(key)
    if value is None or value in known:
        return value
    raise where.error(key, f"this study has no {key} {value!r}{suggestion(value, known)}")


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
            subject = f"{workload} on {profile}"
            checks += (_metric_checks if budget.metric else _checks)(budget, subject, runs)
            if budget.min_per_second is not None:
                checks.append(_ceiling_check(budget, budget.min_per_second, subject, runs))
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
    is_worst = runs[0].cell.options.variance == "worst"
    times_ms = [one.charged_ms if is_worst else one.expected_ms for one in spent]
    for quantity, unit, worst, limit in (
        ("count", "", max(one.requests for one in spent), budget.max_count),
        ("charged time", " ms", max(times_ms), budget.max_charged_ms),
    ):
        if limit is not None:
            relation = "within" if worst <= limit else "over"
            detail = f"{round(worst, 3):.10g}{unit}, {relation} the budget of {limit:.10g}{unit}"
            name = _title(budget, quantity)
            yield Check(subject, name, "passed" if worst <= limit else "failed", detail)


def _metric_checks(budget: Budget, subject: str, runs: list[Finished]) -> Iterator[Check]:
    name, title = budget.metric or "", f"budget: the metric {budget.metric}"
    found = [run.result.metrics.get(name) for run in runs]
    values = [one for one in found if isinstance(one, int | float)]
    if len(values) < len(runs):
        cause = f"a repeat has no number for it{suggestion(name, runs[0].result.metrics)}"
        yield Check(subject, title, "skipped" if budget.may_be_missing else "failed", cause)
        return
    for worst, limit, sign in (
        (max(values), budget.max_value, 1),
        (min(values), budget.min_value, -1),
    ):
        if limit is not None:
            detail = f"{worst:.10g}, against at {'most' if sign > 0 else 'least'} {limit:.10g}"
            yield Check(
                subject, title, "passed" if sign * worst <= sign * limit else "failed", detail
            )


def _ceiling_check(budget: Budget, least: float, subject: str, runs: list[Finished]) -> Check:
    phases = [one for run in runs for one in run.result.phases if budget.names(one.name)]
    is_worst = runs[0].cell.options.variance == "worst"
    each_ms = [
        (one.tpm.charged_ms if is_worst else one.tpm.expected_ms) / one.operations
        for one in phases
        if one.tpm and one.operations
    ]
    if len(each_ms) < len(phases) or not any(each_ms):
        cause = "the phase took no TPM time, or does not say how many operations it did"
        return _missing(budget, subject, "ceiling", cause)
    detail = f"{1000 / max(each_ms):.4g} a second, against at least {least:.10g}"
    verdict: Verdict = "passed" if 1000 / max(each_ms) >= least else "failed"
    return Check(subject, _title(budget, "ceiling"), verdict, detail)


def _spent(budget: Budget, run: Finished) -> list[Summary]:
    """Return what counts against the budget: the whole run, or each time that its phase ran."""
    phases = [one for one in run.result.phases if not budget.phase or budget.names(one.name)]
    summaries = [one.tpm for one in phases if one.tpm] if budget.phase else [run.tpm]
    if budget.unit:
        own = [unit.tpm for one in phases for unit in one.units if unit.may_be(budget.unit)]
        summaries = [add_up(own)] if own else []
    return [add_up([one], budget.command) for one in summaries]

"""Reads the [[budgets]] of a study file."""

from collections.abc import Sequence

from msgspec.structs import replace

from swtpm_timing._support.tomlfile import Table
from swtpm_timing.errors import suggestion
from swtpm_timing.plugin import extension_files
from swtpm_timing.pricing import COMMANDS, spelling_of, version_of
from swtpm_timing.scenarios.runner import Plan
from swtpm_timing.studies.results import Budget, Cell


def read(where: Table, planned: Sequence[tuple[Cell, Plan]]) -> Budget:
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
    )
    if budget.max_charged_ms is None and budget.max_count is None:
        raise where.error("max_charged_ms", "missing; a budget needs this, max_count or both")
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

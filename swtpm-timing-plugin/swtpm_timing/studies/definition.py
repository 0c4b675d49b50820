"""Reads a study file into cells. It reports every mistake that can be found without a VM."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing._support.formats import Table
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.guests.guest import TIMEOUT_S
from swtpm_timing.launch import extension_files
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import OPTIONS, Option
from swtpm_timing.pricing import TPM_VERSIONS
from swtpm_timing.profiles import Profile
from swtpm_timing.profiles.model import persona_digest
from swtpm_timing.profiles.store import is_installed, own_files
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.scenarios.definition import Value
from swtpm_timing.scenarios.runner import Software
from swtpm_timing.studies import applications, budgets
from swtpm_timing.studies.applications import Sources
from swtpm_timing.studies.results import Cell, Manifest, Tolerance, Workload, digest_of

FORMAT = 1
REPEATS = 3
MAX_CELLS = 10_000

_KEYS = (
    *("format", "name", "profiles", "repeats", "timeout_s", "scenarios", "budgets", "tolerance"),
    *OPTIONS,
)
_SCENARIO_KEYS = ("tpm_version", "parameters")
_NOT_IN_A_LINE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class Study:
    """`plans` says how to run each cell, by its id. `files` are all that the study reads."""

    path: Path
    manifest: Manifest
    plans: Mapping[str, runner.Plan]
    timeout_s: float
    files: frozenset[Path]

    @property
    def own_profiles(self) -> list[Profile]:
        """The profiles that were given as files."""
        chips = {plan.profile.name: plan.profile for plan in self.plans.values() if plan.profile}
        return [chip for chip in chips.values() if not is_installed(chip)]

    def cell(self, start_of_id: str) -> Cell:
        found = [cell for cell in self.manifest.cells if cell.id.startswith(start_of_id.lower())]
        if len(found) != 1:
            raise InputError(
                f"{len(found)} cells have an id that begins {start_of_id!r};"
                " `study run --dry-run` lists them"
            )
        return found[0]

    def require_outside(self, results: Path) -> None:
        """Results in a scenario's folder would count as a change to it, after every cell."""
        for folder in {plan.scenario.folder for plan in self.plans.values()}:
            if folder and results.resolve().is_relative_to(folder):
                raise InputError(f"{results} is inside the scenario {folder}: use -o")


@dataclass(frozen=True)
class _Row:
    """A workload, with the profiles that fit it. None among them is stock swtpm."""

    workload: Workload
    plan: runner.Plan
    inputs_digest: str
    chips: list[Profile | None]


def load(path: Path) -> Study:
    top = Table.read(path, FORMAT)
    top.allow_only(_KEYS)
    sources = Sources(path)
    chips, settings = _profiles(top, sources), _settings(top)
    with top.blamed("persona"):
        personas = {one.name: settings.persona_of(one) for one in chips}
    repeats = _positive(top, "repeats", REPEATS, MAX_CELLS)
    listed = top.table("scenarios")
    _require_few_enough(top, repeats, chips)
    rows = [
        row
        for name in listed
        for software, fixed in _software(listed, name, sources)
        for row in _rows(listed, name, software, chips, fixed)
    ]
    if not rows:
        raise top.error("scenarios", "missing; add a table such as [scenarios.sealed-storage]")
    for chip in chips:
        if not any(chip in row.chips for row in rows):
            cause = f"{chip.name} is a TPM {chip.tpm_version}, on which no scenario here runs"
            raise top.error("profiles", cause)
    if (count := repeats * sum(len(row.chips) for row in rows)) > MAX_CELLS:
        raise top.error("repeats", f"the study would have {count} cells; the limit is {MAX_CELLS}")

    digests = {name: persona_digest(one) for name, one in personas.items() if one}
    # Repeat by repeat, so that a host that slows down over the hours slows all profiles alike.
    planned = [
        _cell(row, chip, digests, settings, repeat)
        for repeat in range(1, repeats + 1)
        for row in rows
        for chip in row.chips
    ]
    cells = [cell for cell, _ in planned]
    manifest = Manifest(
        name=_printable(top, "name", top.optional_text("name") or path.stem),
        cells=cells,
        budgets=[budgets.read_budget(one, planned) for one in top.tables("budgets")],
        tolerance=_tolerance(top.table("tolerance")),
    )
    timeout_s = _positive(top, "timeout_s", int(TIMEOUT_S), 86400)
    plans = {cell.id: plan for cell, plan in planned}
    return Study(sources.origin, manifest, plans, timeout_s, frozenset(sources.used))


def _require_few_enough(top: Table, repeats: int, chips: list[Profile]) -> None:
    """Check a lower bound on the number of cells, before any is built."""
    listed, workloads = top.table("scenarios"), 0
    for name in listed:
        given = listed.table(name).table("parameters")
        size = 1
        for parameter in given:
            size = min(size * len(set(map(str, given.values(parameter)))), MAX_CELLS + 1)
        if size > MAX_CELLS:
            cause = f"they make more than the limit of {MAX_CELLS} cells"
            raise listed.table(name).error("parameters", cause)
        workloads += size
    fewest = min(
        sum(chip.tpm_version in (None, one) for chip in chips) or len(chips) for one in TPM_VERSIONS
    )
    if (count := repeats * workloads * fewest) > MAX_CELLS:
        raise top.error(
            "repeats", f"the study would have at least {count} cells; the limit is {MAX_CELLS}"
        )


def _positive(where: Table, key: str, default: int, most: int) -> int:
    value = where.count(key, most) if key in where else default
    if not value:
        raise where.error(key, "must be at least 1")
    return value


def _printable(where: Table, key: str, name: str) -> str:
    if not name.strip() or len(name) > 100 or _NOT_IN_A_LINE.search(name):
        raise where.error(key, "a name must be one line of 1 to 100 characters")
    return name


def _profiles(top: Table, sources: Sources) -> list[Profile]:
    names = top.texts("profiles")
    if not names:
        raise top.error("profiles", "missing; name chips from `swtpm-timing profiles list`")
    chips: dict[str, Profile] = {}
    for name in dict.fromkeys(names):
        with top.blamed("profiles"):
            chip = profiles.load(name, sources.folder)
        if chips.setdefault(chip.name, chip).path != chip.path:
            raise top.error("profiles", f"two are named {chip.name}; rename the file of one")
        sources.used.update(own_files(chip))
    return list(chips.values())


def _settings(top: Table) -> Settings:
    return Settings().with_options(
        {name: _value(top, OPTIONS[name]) for name in OPTIONS if name in top}
    )


def _value(top: Table, option: Option) -> Value:
    if option.choices:
        return top.choice(option.name, option.choices)
    if option.kind is str:
        text = ",".join(top.texts(option.name))
        with top.blamed(option.name):
            Settings().with_options({option.name: text})
        return text
    if option.kind is bool:
        return top.flag(option.name, default=False)
    # Results are JSON, whose readers lose the last digits of a larger number.
    value = (top.count if option.kind is int else top.number)(option.name, min(option.most, 2**53))
    with top.blamed(option.name):
        option.check(value)
    return value


def _rows(
    listed: Table, name: str, scenario: Software, chips: list[Profile], fixed: dict[str, Value]
) -> Iterator[_Row]:
    where = listed.table(name)
    versions = _versions(where, scenario, chips)
    if not versions:
        wanted = " or ".join(_own_versions(where, scenario))
        raise listed.error(name, f"runs on TPM {wanted}, but none of the profiles is for that")
    inputs = scenario.inputs()
    for version in versions:
        fitting = [chip for chip in chips if chip.tpm_version in (None, version)]
        extensions = scenario.extensions.get(version, ())
        with listed.blamed(name):
            code = extension_files.digest(extensions)
        inputs_digest = digest_of(inputs, code)
        # Stock swtpm has no extensions, and so cannot be the baseline of a scenario that needs one.
        columns = [*([] if extensions else [None]), *fitting]
        for given in (fixed | values for values in _grid(where, scenario)):
            with listed.blamed(name):
                plan = runner.plan(scenario, columns[0], version, given)
            shown = {key: plan.parameters[key] for key in given}
            yield _Row(Workload(name, version, shown), plan, inputs_digest, columns)


def _software(
    listed: Table, name: str, sources: Sources
) -> list[tuple[Software, dict[str, Value]]]:
    """Return what a table runs. Each kind of boot is an entry, with a parameter that names it."""
    where = listed.table(_printable(listed, name, name))
    where.allow_only(("command", "boot", "folder", *_SCENARIO_KEYS, *applications.STUDY_KEYS))
    if "command" in where or "boot" in where:
        if "folder" in where:
            raise where.error(
                "folder", "is for a scenario in Python; it cannot go with `command` or `boot`"
            )
        own = applications.read(where, sources, where.optional_text("command") or "")
        if "boot" not in where:
            return [(own, {})]
        if "boot" in where.table("parameters"):
            raise where.table("parameters").error("boot", "is reserved: it names the kind of boot")
        return [(one, {"boot": which}) for which, one in applications.boots(where, own).items()]
    for key in applications.STUDY_KEYS:
        if key in where:
            raise where.error(
                key, "is for an application of your own, which needs a `command` or a `boot`"
            )
    if "folder" in where:
        folder = sources.path(where, "folder", where.text("folder"))
        sources.under(where, "folder", folder)
        with where.blamed("folder"):
            return [(definition.load(folder), {})]
    shipped = {one.name: one for one in definition.shipped()}
    if name not in shipped:
        cause = f"no shipped scenario has this name{suggestion(name, shipped)}"
        raise listed.error(name, f"{cause}; one of your own needs a `command` or a `folder`")
    return [(shipped[name], {})]


def _own_versions(where: Table, scenario: Software) -> list[str]:
    if "tpm_version" not in where:
        return list(scenario.tpm_versions)
    asked = list(dict.fromkeys(map(str, where.values("tpm_version"))))
    if not set(asked) <= set(scenario.tpm_versions):
        allowed = " or ".join(f'"{version}"' for version in scenario.tpm_versions)
        raise where.error("tpm_version", f"must be {allowed}")
    return asked


def _versions(where: Table, scenario: Software, chips: list[Profile]) -> list[str]:
    """A profile that fits either version runs on those asked for, or else beside the others."""
    own = _own_versions(where, scenario)
    stated = {chip.tpm_version for chip in chips}
    if None in stated and "tpm_version" in where:
        return own
    return [version for version in own if version in stated] or (own[:1] if None in stated else [])


def _grid(where: Table, scenario: Software) -> list[dict[str, Value]]:
    given = where.table("parameters")
    axes: dict[str, list[Value]] = {}
    for name in given:
        values = given.values(name)
        with given.blamed(name):
            parsed = [scenario.values({name: one})[name] for one in values]
            axes[name] = list(dict.fromkeys(parsed))
            if len(set(map(repr, parsed))) > len(axes[name]):
                raise InputError(
                    "has values that count as one, like 1 and true; put them in quotes"
                )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _cell(
    row: _Row, chip: Profile | None, personas: Mapping[str, str], settings: Settings, repeat: int
) -> tuple[Cell, runner.Plan]:
    seed = settings.options.seed + repeat - 1
    settings = settings.with_options({"seed": seed}).resolved(chip) if chip else Settings()
    name, digest = (chip.name, profiles.digest(chip)) if chip else (None, None)
    options, persona = settings.options, personas.get(name or "")
    asked = row.workload, row.inputs_digest, name, digest, persona, options.pricing, options.others
    cell_id = digest_of(*asked, repeat)[:16]
    cell = Cell(cell_id, row.workload, name, digest, options, repeat, options.others)
    return cell, replace(row.plan, profile=chip, settings=settings)


def _tolerance(where: Table) -> Tolerance:
    where.allow_only(Tolerance.__struct_fields__)
    percents = {key: where.number(key) for key in where if key.endswith("_percent")}
    return Tolerance(**percents, may_be_missing=where.flag("may_be_missing", default=False))

"""A study's cells and budgets, and their results, as they are stored in JSON."""

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from swtpm_timing._support.formats import read_text
from swtpm_timing.options import Options
from swtpm_timing.scenarios.application import text_of
from swtpm_timing.scenarios.definition import Value
from swtpm_timing.scenarios.results import PACKAGES, Result
from swtpm_timing.traces import Summary

FORMAT = 1
STOCK = "stock swtpm"


class Workload(msgspec.Struct, frozen=True):
    """A scenario with one value for each parameter, on one version of TPM."""

    scenario: str
    tpm_version: str
    parameters: dict[str, Value]

    def __hash__(self) -> int:
        return hash((self.scenario, self.tpm_version, frozenset(self.parameters.items())))

    def __str__(self) -> str:
        settings = [f"{name}={text_of(value)}" for name, value in self.parameters.items()]
        return f"{self.scenario} ({', '.join([f'TPM {self.tpm_version}', *settings])})"


class Cell(msgspec.Struct, frozen=True):
    """One run. `id` is a digest of what the study asks of it. No profile means stock swtpm."""

    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    workload: Workload
    profile: str | None
    profile_digest: str | None
    options: Options
    repeat: int  # from 1
    other_options: dict[str, Value] = {}  # those not at their defaults

    def __post_init__(self) -> None:
        others: dict[str, Any] = self.other_options  # Older results have these only here.
        msgspec.structs.force_setattr(self, "options", replace(self.options, **others))

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return f"{self.workload} on {self.profile or STOCK}, repeat {self.repeat}"


class Budget(msgspec.Struct, frozen=True):
    """Limits on the cells, phases and commands named. None stands for all."""

    scenario: str | None = None
    profile: str | None = None
    phase: str | None = None
    command: str | None = None
    max_charged_ms: float | None = None
    max_count: int | None = None
    may_be_missing: bool = False
    unit: str | None = None
    min_per_second: float | None = None  # of the phase's operations, as the TPM allows
    metric: str | None = None
    min_value: float | None = None
    max_value: float | None = None

    def names(self, phase: str) -> bool:
        """A phase that occurs again has a number after its name."""
        return self.phase in (phase, re.sub(r" \(\d+\)$", "", phase))

    def covers(self, cell: Cell) -> bool:
        return (
            cell.profile is not None
            and self.scenario in (None, cell.workload.scenario)
            and self.profile in (None, cell.profile)
        )


class Tolerance(msgspec.Struct, frozen=True):
    """By how much a time or a count may grow before `compare` calls it a regression."""

    charged_percent: float = 1.0
    count_percent: float = 0.0
    may_be_missing: bool = False


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """study.json: what was asked for."""

    format: int = FORMAT
    name: str
    cells: list[Cell]
    budgets: list[Budget] = []
    tolerance: Tolerance = Tolerance()


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """cell.json: a finished cell, with where and on what it ran."""

    format: int = FORMAT
    cell: Cell
    host: str
    finished_at: str  # ISO 8601
    versions: dict[str, str]
    result: Result
    jobs: int = 1  # how many cells ran at once
    cpu_wait_percent: float | None = None  # of its time, in which a process of the host had to wait
    fingerprint: str | None = None  # of the software that it ran on, if all of that is known


@dataclass(frozen=True)
class Finished:
    outcome: Outcome
    traces: dict[str, Path]  # by guest

    @property
    def cell(self) -> Cell:
        return self.outcome.cell

    @property
    def result(self) -> Result:
        return self.outcome.result

    @property
    def packages(self) -> dict[str, str]:
        """The versions of the packages in its guests, as far as they were kept."""
        lists = (path.with_name(f"{guest}{PACKAGES}") for guest, path in self.traces.items())
        lines = (
            line for one in lists if one.is_file() for line in read_text(one, 1 << 22).split("\n")
        )
        return dict(line.partition(" ")[::2] for line in lines if line)

    @property
    def tpm(self) -> Summary:
        """The commands of the trusted phases. Stock swtpm shows none."""
        return self.result.tpm or Summary()


@dataclass(frozen=True)
class Results:
    """A study as far as it has run. `failures` holds messages by the cell's id.

    A finished cell has a failure too if it was to run again, and that has not succeeded.
    """

    manifest: Manifest
    finished: list[Finished]
    failures: dict[str, str] = field(default_factory=dict)
    profile_files: list[Path] = field(default_factory=list)  # of those that are not installed

    @property
    def unfinished(self) -> list[Cell]:
        done = {one.cell.id for one in self.finished}
        return [cell for cell in self.manifest.cells if cell.id not in done]

    def series(self) -> dict[tuple[Workload, str], list[Finished]]:
        """Return the repeats of each workload under each profile, without stock swtpm's."""
        groups: dict[tuple[Workload, str], list[Finished]] = {}
        for one in self.finished:
            if one.cell.profile:
                groups.setdefault((one.cell.workload, one.cell.profile), []).append(one)
        return groups


def digest_of(*values: object) -> str:
    text = json.dumps(msgspec.to_builtins(values), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()

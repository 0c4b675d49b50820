"""The shipped TPM 2.0 profiles, made from the figures in `profiles/measurements`."""

import csv
import statistics
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import inf
from pathlib import Path

from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.fitting import fit, rounded
from swtpm_timing.measuring.fitting.field import Factors, Field, refined
from swtpm_timing.measuring.fitting.observations import Observation, combined
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import CommandTime, Cost, Profile, store

# A row has one of these sets of percentiles, or none.
_PERCENTS = (
    (),
    (0, 1, 10, 25, 50, 75, 90, 95, 99, 100),
    (0, 1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99, 100),
)

_POOLED_KEY = ("TPM2_Create", "rsa2048"), "rsa_keygen_2048"


@dataclass(frozen=True)
class Row:
    """One run of one test. `beside` names the commands that were timed along with it."""

    test: Test
    beside: tuple[Test, ...]
    run: str
    samples: int | None
    mean_ms: float
    quantiles_ms: Mapping[float, float]

    @property
    def computer(self) -> str:
        """Runs on one make and model of computer share their letter."""
        return self.run[0]


@dataclass(frozen=True)
class MeasuredChip:
    """An entry of chips.toml, with the rows of its file."""

    name: str
    rows: Sequence[Row]
    source: str
    credit: str
    vendor: str | None = None
    model: str | None = None
    firmware: str | None = None
    kind: str = "discrete"
    description: str | None = None
    aliases: Sequence[str] = ()
    sibling: str | None = None
    pooled_keys_ms: Sequence[float] = ()
    is_slow_run: bool = False
    is_for_pcs: bool = True
    what_if: bool = False

    @property
    def run_count(self) -> int:
        return len({row.run for row in self.rows})

    @property
    def is_pooled(self) -> bool:
        """Whether its only RSA keys are the few that wolfTPM made, perhaps from a pool."""
        return self.source == "wolftpm" and self.kind == "discrete"

    @property
    def random_ms(self) -> float:
        return min(
            (r.mean_ms for r in self.rows if r.test.command == "TPM2_GetRandom"), default=inf
        )

    def shipped(self) -> Profile:
        """Return the profile as installed, even if an administrator's has taken its name."""
        return store.load(store.SHIPPED / f"{self.name}.toml")


@dataclass(frozen=True)
class Library:
    """The chips, and the work that each of their tests does."""

    chips: Mapping[str, MeasuredChip]
    work: Mapping[Test, Work]
    field: Field

    @classmethod
    def shipped(cls) -> "Library":
        folder = workloads.WORK_FILE.parent
        return cls(read_chips(folder), workloads.shipped_work(), Field.read(folder))

    def observations(self, chip: MeasuredChip, rows: Iterable[Row]) -> dict[Test, Observation]:
        """Return one observation for each test in `rows` that libtpms can do."""
        runs = defaultdict(list)
        for row in rows:
            if row.test in self.work:
                runs[row.test].append(
                    Observation(
                        self.work[row.test],
                        row.mean_ms,
                        chip.credit,
                        row.samples,
                        row.quantiles_ms,
                        # A rate that was published for whole messages is no command's own time.
                        "derived" if row.test.command == "TPM2_SequenceUpdate" else "measured",
                        tuple(self.work[test] for test in row.beside),
                    )
                )
        return {test: combined(observations) for test, observations in runs.items()}

    @cached_property
    def factors(self) -> Factors:
        fitted = cache(lambda name: self.fitted(self.chips[name]))
        pooled = [name for name, chip in self.chips.items() if chip.is_pooled]
        return self.field.factors(fitted, pooled, self.work)

    def profile(self, chip: MeasuredChip) -> Profile:
        profile = self.fitted(chip)
        return refined(
            profile, self.work, self.factors, is_pooled=chip.is_pooled, is_for_pcs=chip.is_for_pcs
        )

    def fitted(self, chip: MeasuredChip) -> Profile:
        """Return what the chip's own times give."""
        observations = self.observations(chip, chip.rows)
        if chip.sibling:
            sibling = self.chips[chip.sibling]
            source = f"timed on {sibling.name}, not on this chip; {sibling.credit}"
            for test, observation in self.observations(sibling, sibling.rows).items():
                observations.setdefault(test, replace(observation, basis="assumed", source=source))
        profile = fit(
            observations.values(),
            chip.name,
            vendor=chip.vendor,
            model=chip.model,
            firmware=chip.firmware,
            description=chip.description or _description(chip),
        )
        profile = replace(profile, what_if=chip.what_if)
        if chip.is_slow_run:
            usual = [one for one in self.chips.values() if not one.is_slow_run]
            alike = [one for one in usual if one.vendor == chip.vendor] or usual
            inflated_ms = chip.random_ms - min(one.random_ms for one in alike)
            profile = replace(profile, inflated_ms=rounded(inflated_ms, 3))
        return _with_pool(profile, chip) if chip.pooled_keys_ms else profile


def read_chips(folder: Path) -> dict[str, MeasuredChip]:
    index = tomllib.loads((folder / "chips.toml").read_text(encoding="utf-8"))
    return {
        name: MeasuredChip(
            name,
            list(_rows(folder / entry["source"] / f"{name}.csv")),
            credit=index["sources"][entry["source"]],
            **entry,
        )
        for name, entry in index["chips"].items()
    }


def _rows(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            first, *beside = (Test(name, row["parameters"]) for name in row["command"].split("+"))
            times = [float(ms) for ms in row["quantiles_ms"].split()]
            percents = next(percents for percents in _PERCENTS if len(percents) == len(times))
            yield Row(
                first,
                tuple(beside),
                row["run"],
                int(row["samples"]) if row["samples"] else None,
                float(row["mean_ms"]),
                dict(zip(percents, times, strict=True)),
            )


def _description(chip: MeasuredChip) -> str:
    tests = len({row.test for row in chip.rows})
    return (
        f"{chip.vendor} {chip.model}, firmware {chip.firmware}: {tests} tests,"
        f" {'one run' if chip.run_count == 1 else f'{chip.run_count} runs'}"
        + (f"; the rest from {chip.sibling}" if chip.sibling else "")
        + ("; every time may be inflated, since TPM2_GetRandom was slow" * chip.is_slow_run)
    )


def _with_pool(profile: Profile, chip: MeasuredChip) -> Profile:
    """The keys that came from the pool show its size, and what a key takes besides its primes."""
    key, op = _POOLED_KEY
    whole = profile.commands[key]
    search_ms = rounded(whole.cost.time_ms - statistics.fmean(chip.pooled_keys_ms))
    pool_primes = 2 * len(chip.pooled_keys_ms)
    search = Cost(search_ms, "derived", chip.credit, prime_search=True, pool_primes=pool_primes)
    time = CommandTime(whole.work, replace(whole.cost, basis="derived"))
    return replace(
        profile, costs={**profile.costs, op: search}, commands={**profile.commands, key: time}
    )

"""Makes a profile and a persona of a run."""

import math
import statistics
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.algtest.results import ALGTEST, BenchmarkRun, Timing
from swtpm_timing.measuring.fitting import Observation, fit
from swtpm_timing.measuring.fitting.field import Factors, refined
from swtpm_timing.measuring.fitting.observations import observation
from swtpm_timing.measuring.workloads import CATALOGUE, Test, metered
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import Cost, Profile, abilities, store
from swtpm_timing.profiles.persona import Abilities, Persona, from_text
from swtpm_timing.tpm.capabilities import Chip

TRIED = ("rsa1024", "rsa2048", "aes128", "aes192", "aes256")
"""The key sizes that every version of the tool tries."""


_GET_RANDOM = Test("TPM2_GetRandom", "bytes=32")
# TPMScan has runs in which every time is inflated, for an unknown reason. This detects them.
_SLOW_RUN_MS = 10
# Most costs rest on an empty command, a hash, a wrapped object and a private RSA operation.
_ESSENTIAL = ("TPM2_GetRandom", "TPM2_Hash", "TPM2_Create", "TPM2_Sign")


def key_sizes(
    made: Collection[str], tried: Iterable[str], values: Mapping[str, int]
) -> dict[str, bool]:
    """Return which key sizes a chip has, from the keys that it made.

    The tool leaves out a size that TPM2_TestParms refuses. But some chips make no symmetric key at
    all, so a size counts as lacking only if the chip made another of the same algorithm.
    """
    algorithms = set(map(abilities.algorithm_of, made))
    known = {name: False for name in tried if abilities.algorithm_of(name) in algorithms}
    known |= dict.fromkeys(made, True)
    # The cipher that protects saved contexts is one that the chip has.
    own = f"aes{values.get('context_sym_size')}"
    if values.get("context_sym") == abilities.named("algorithms")["aes"] and own in TRIED:
        known.setdefault(own, True)
    return known


def of_run(run: BenchmarkRun, source: str, *, is_whole: bool) -> Persona | None:
    """Unless the run `is_whole`, a test that it lacks says nothing of the chip."""
    keys = {test.get("key") for test in run.results}
    made = [name for key in sorted(keys) if (name := abilities.spelling_of("key_sizes", key))]
    curves = (abilities.spelling_of("curves", key.removeprefix("ECC-")) for key in sorted(keys))
    sizes = key_sizes(made, TRIED if is_whole else (), run.properties)
    lists = {
        "curves": Abilities(dict.fromkeys(filter(None, curves), True), False, "measured", source),
        "key_sizes": Abilities(sizes, False, "derived", source),
    }
    lists |= {kind: Abilities.only(names, source) for kind, names in run.lists.items() if names}
    if run.properties:
        persona = Persona.of(lists, run.properties, source)
    else:
        persona = Persona.of(lists, _identity(run.chip), source, "derived")
    return persona if persona.lists or persona.properties else None


def _identity(chip: Chip) -> dict[str, int]:
    """Turn the heading of a summary back into properties."""
    if not chip.manufacturer:
        return {}
    texts = {f"vendor_string_{n + 1}": chip.model[4 * n : 4 * n + 4] for n in range(4)}
    values = {
        k: from_text(text) for k, text in {"manufacturer": chip.manufacturer, **texts}.items()
    }
    parts = [int(part) for part in chip.firmware.split(".") if part.isdecimal() and len(part) < 6]
    if len(parts) == 4 and max(parts) <= 0xFFFF:
        values["firmware_version_1"] = parts[0] << 16 | parts[1]
        values["firmware_version_2"] = parts[2] << 16 | parts[3]
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Imported:
    """`unused` are the tests that libtpms cannot do, and so no guest can ask for."""

    profile: Profile
    used: Sequence[Test]
    unused: Sequence[Test]


def imported(run: BenchmarkRun, name: str) -> Imported:
    chip, works = run.chip, _works(sorted(run.results))
    if not works:
        raise InputError("no test in this run is of an algorithm that libtpms has")
    _warn_of_flaws(run)
    source, is_algtest = f"{run.tool} on {chip}", run.tool == ALGTEST
    observations = [_observation(work, run.results[test], source) for test, work in works.items()]
    if not is_algtest:
        observations = list(map(_as_wolftpm_timed, works, observations))
    description = f"{chip}: {len(works)} tests imported from {run.tool}"
    like = None
    if lacking := _lacking(observations):
        like = _nearest(chip.vendor, observations)
        observations += _borrowed(like, observations)
        description += f"; the rest from {like.name}"
        warnings.warn(
            f"this run has no time for {', '.join(lacking)}; what it lacks is taken from"
            f" {like.name}, and marked assumed",
            stacklevel=2,
        )
    profile = fit(
        observations,
        name,
        vendor=chip.vendor or None,
        model=chip.model or None,
        firmware=chip.firmware or None,
        description=description,
        like=like,
    )
    if like:
        profile = replace(profile, costs=_marked_assumed(profile.costs, like))
    folder = workloads.WORK_FILE.parent
    has_pooled_keys = not is_algtest and any(one.prime_search for one in observations)
    profile = refined(
        profile, workloads.shipped_work(), Factors.read(folder), is_pooled=has_pooled_keys
    )
    if is_algtest:
        profile = replace(profile, persona=of_run(run, source, is_whole=not lacking))
    return Imported(profile, list(works), [test for test in run.results if test not in works])


def _works(tests: Sequence[Test]) -> dict[Test, Work]:
    rare = [test for test in tests if test not in CATALOGUE]
    known = {**workloads.shipped_work(), **(metered(rare) if rare else {})}
    return {test: known[test] for test in tests if test in known}


def _warn_of_flaws(run: BenchmarkRun) -> None:
    flaws = [f"{name!r:.80} is no test that is known, and was left out" for name in run.unknown]
    if not run.chip.manufacturer:
        flaws.append("this run does not name its chip; add `vendor` and `firmware` to the profile")
    if (quickest := run.results.get(_GET_RANDOM)) and quickest.mean_ms > _SLOW_RUN_MS:
        flaws.append(
            f"TPM2_GetRandom took {quickest.mean_ms:.1f} ms; in published runs, more than"
            f" {_SLOW_RUN_MS} ms goes with times that are all inflated"
        )
    for flaw in flaws:
        warnings.warn(flaw, stacklevel=3)


def _observation(work: Work, result: Timing, source: str) -> Observation:
    if result.samples_ms:
        return observation(work, result.samples_ms, source)
    return Observation(work, result.mean_ms, source, result.count)


def _as_wolftpm_timed(test: Test, one: Observation) -> Observation:
    """It loads and flushes each key that it makes, and gives rates for whole messages."""
    if test.command == "TPM2_Create":
        others = [Test(name, test.parameters) for name in ("TPM2_Load", "TPM2_FlushContext")]
        return replace(one, beside=tuple(_works(others).values()))
    return replace(one, basis="derived") if test.command == "TPM2_SequenceUpdate" else one


def _lacking(observations: Sequence[Observation]) -> list[str]:
    commands = {each.work.command for each in observations if not each.prime_search}
    if "TPM2_SequenceUpdate" in commands:
        commands.add("TPM2_Hash")
    lacking = [command for command in _ESSENTIAL if command not in commands]
    private = {"rsa_sign_2048", "rsa_decrypt_2048"}
    if not any(private & each.work.ops.keys() for each in observations):
        lacking.append("RSA-2048 keys in use")
    return lacking


def _measured(profile: Profile) -> Mapping[tuple[str, str], float]:
    times = profile.commands.items()
    return {key: time.cost.time_ms for key, time in times if time.cost.basis == "measured"}


def _nearest(vendor: str, observations: Sequence[Observation]) -> Profile:
    """Return the shipped chip, of the same vendor if there is one, whose times are most alike."""

    def distance(profile: Profile) -> tuple[bool, float]:
        theirs = _measured(profile)
        logs = [abs(math.log(o.mean_ms / theirs[o.key])) for o in observations if o.key in theirs]
        return profile.vendor != vendor, statistics.fmean(logs) if logs else math.inf

    shipped = map(profiles.load, sorted(store.SHIPPED.glob("*.toml")))
    complete = (
        profile
        for profile in shipped
        if not profile.parent and not profile.inflated_ms
        if {command for command, _ in _measured(profile)} >= {*_ESSENTIAL}
    )
    return min(complete, key=distance)


def _marked_assumed(costs: Mapping[str, Cost], like: Profile) -> dict[str, Cost]:
    """A run with few tests cannot show the small costs, so they depend on borrowed times."""
    source = f"fitted mostly to {like.name}"
    return {
        op: cost.scaled(1, "assumed", source)
        if cost.basis != "assumed" and not op.startswith(("rsa_", "ecc_"))
        else cost
        for op, cost in costs.items()
    }


def _borrowed(like: Profile, own: Sequence[Observation]) -> list[Observation]:
    source, timed = f"timed on {like.name}, not on this chip", {each.key for each in own}
    times = (like.commands[key] for key in _measured(like) if key not in timed)
    others = (
        Observation(time.work, time.cost.time_ms, source, None, time.cost.quantiles_ms, "assumed")
        for time in times
    )
    return [other for other in others if not other.prime_search]  # key costs come from `like`

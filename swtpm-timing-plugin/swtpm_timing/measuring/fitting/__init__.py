"""Turns measured times into a profile. profiles/measurements/README.md describes the method."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.fitting import least_squares
from swtpm_timing.measuring.fitting.least_squares import HMAC_PER_COMMAND, Merged
from swtpm_timing.measuring.fitting.observations import Observation, combined
from swtpm_timing.options import Options
from swtpm_timing.pricing import BASES, OPS, Pricer, Work, version_of
from swtpm_timing.profiles import CommandTime, Cost, Profile, gaps

__all__ = ["Observation", "combined", "fit"]

_BULK_BYTES = 1024
_PUBLIC_KEY = ("rsa_", "ecc_")
# A key's time is stated as measured only if the op, which several commands share, gives it back.
_KEY_TOLERANCE = 0.02


_HEADER_BYTES = 10
_MANY_BYTES = 256

# The work of TPM2_Create for an HMAC key, less the command itself.
_WRAPPING = {"in_byte": 57, "out_byte": 452, "cipher_block": 7, "hmac": 4, "sha256_block": 24}

_CIPHERING = ("TPM2_EncryptDecrypt", "TPM2_Context")

_SELF_TEST = ("hmac", "rsa_sign_2048", "rsa_verify_2048", "ecc_sign_p256", "ecc_verify_p256")

# Where these were timed with several algorithms, the chip most likely lacks the others.
_BY_ALGORITHM = ("TPM2_Create", "TPM2_Hash", "TPM2_Sign", "TPM2_VerifySignature")

_UNTIMED = "an algorithm that the chip lacks, or that was not timed: priced by its work alone"


# A quantile this near the line between its neighbours, as a share of the mean, is dropped.
_STRAIGHT = 0.005
# With fewer keys than this, the model of a prime search gives a better tail than the samples.
_LEAST_KEYS = 30
_TAIL_PERCENTS = (97, 98, 99.5, 99.8, 99.9, 99.95)


def fit(
    observations: Iterable[Observation],
    name: str,
    *,
    vendor: str | None = None,
    model: str | None = None,
    firmware: str | None = None,
    description: str | None = None,
    like: Profile | None = None,
) -> Profile:
    """Return the profile of the TPM that was observed, of either version.

    Observations of the very same work are combined. Of those that share a command and variant,
    the first is stated and the others shape the costs. A failed command only shapes the costs.
    Costs that no observation bears on are taken from `like`, and marked assumed.
    """
    groups = _grouped(observations)
    steady = [group for group in groups if not group[0].prime_search]
    if not steady:
        raise InputError("too little to fit a profile: no command has a time, RSA keys apart")
    everything = [observation for group in groups for observation in group]
    tpm_version = version_of(everything[0].work.command)
    tpm2 = tpm_version == "2.0"
    costs = _costs(steady, tpm2)
    if like:
        costs = _borrowed(like) | costs
    for choices in gaps.REQUIRED:
        if not costs.keys() & choices:
            raise InputError(
                f"too little to fit a profile: no timed command shows the cost of {choices[0]}"
            )
    if tpm2:
        costs = _assumed_costs(costs) | costs
    costs |= _key_costs(everything, _pricer(costs))
    pricer = _pricer(costs)
    times = [_command_time(group, pricer) for group in groups if group[0].work.rc == 0]
    commands = {time.key: time for time in times if time}
    if tpm2:
        unmeasured = _assumed_commands(commands, pricer)
        commands |= {time.key: time for time in unmeasured if time.key not in commands}
    return Profile(
        name=name,
        costs={op: costs[op] for op in OPS if op in costs},
        commands=commands,
        tpm_version=tpm_version,
        vendor=vendor,
        model=model,
        firmware=firmware,
        description=description,
    )


def _pricer(costs: Mapping[str, Cost]) -> Pricer:
    return compiler.pricer(Profile("costs", costs), Options(variance="mean"))


def _grouped(observations: Iterable[Observation]) -> list[list[Observation]]:
    groups: dict[object, dict[object, list[Observation]]] = defaultdict(lambda: defaultdict(list))
    for observation in observations:
        work = frozenset(observation.counts.items())
        groups[observation.key, observation.work.rc][work].append(observation)
    return [[combined(runs) for runs in group.values()] for group in groups.values()]


def _costs(groups: Sequence[Sequence[Observation]], tpm2: bool) -> dict[str, Cost]:
    observations = [observation for group in groups for observation in group]
    merged = _merged_ops(groups) if tpm2 else {}
    costs = {}
    for op, time_ms in least_squares.solve(groups, merged).items():
        evidence = [observation for observation in observations if _shows(observation, op)]
        if evidence:
            best = min(evidence, key=lambda observation: BASES.index(observation.basis))
            source = f"fitted to: {best.source}"
            costs[op] = Cost(rounded(time_ms, 4), _at_best_derived(best), source)
    if "out_byte" in merged:
        costs["out_byte"] = costs["in_byte"]
    return costs


def _shows(observation: Observation, op: str) -> bool:
    """Beside a public-key operation, an HMAC's time is too small to measure."""
    counts = observation.counts
    return op in counts and not (op == "hmac" and any(o.startswith(_PUBLIC_KEY) for o in counts))


def _at_best_derived(observation: Observation) -> str:
    return max("derived", observation.basis, key=BASES.index)


def _borrowed(like: Profile) -> dict[str, Cost]:
    return {
        op: replace(cost.scaled(1, "assumed", f"as in {like.name}"), energy_mj=None)
        for op, cost in like.costs.items()
    }


def _time_beside(observation: Observation, pricer: Pricer) -> float:
    return sum(pricer.charge(work).time_ms for work in observation.beside)


def _key_costs(observations: Sequence[Observation], pricer: Pricer) -> dict[str, Cost]:
    """The spread of an RSA key goes on its op, so that every command that makes one shares it."""
    searches = defaultdict(list)
    for observation in observations:
        if op := observation.prime_search:
            rest = replace(observation.work, ops={**observation.work.ops, op: 0})
            steady_ms = pricer.charge(rest).time_ms + _time_beside(observation, pricer)
            searches[op].append(observation.less(steady_ms))
    pooled = {op: combined(runs) for op, runs in searches.items()}
    return {op: key_cost(key, _at_best_derived(key)) for op, key in pooled.items()}


def _command_time(group: Sequence[Observation], pricer: Pricer) -> CommandTime | None:
    first = group[0]
    basis = _at_best_derived(first) if first.beside else first.basis
    alone = first.less(_time_beside(first, pricer))
    work = replace(first.work, template=None, idle_ms=0.0)
    if not first.prime_search:
        return CommandTime(work, command_figure(alone, basis), _per_byte(group, pricer))
    time_ms = pricer.charge(work).time_ms
    if abs(time_ms - alone.mean_ms) > _KEY_TOLERANCE * time_ms:
        return None
    return CommandTime(work, Cost(rounded(time_ms), basis, first.source))


def _per_byte(group: Sequence[Observation], pricer: Pricer) -> float:
    """Return how the time that the costs leave over grows with the size of the request."""

    def left_ms(observation: Observation) -> float:
        price_ms = pricer.charge(observation.work).time_ms + _time_beside(observation, pricer)
        return observation.mean_ms - price_ms

    first = group[0]
    other = max(group, key=lambda each: abs(each.work.in_bytes - first.work.in_bytes))
    more_bytes = other.work.in_bytes - first.work.in_bytes
    if abs(more_bytes) >= _BULK_BYTES / 8:
        slope = (left_ms(other) - left_ms(first)) / more_bytes
    elif first.work.in_bytes >= _BULK_BYTES and len(group) == 1:  # a rate, timed at one size
        slope = left_ms(first) / first.work.in_bytes
    else:
        slope = 0
    return rounded(max(slope, 0), 4)


def _merged_ops(groups: Sequence[Sequence[Observation]]) -> Merged:
    """Return the ops that no test times for their own sake, given the tests of each variant."""
    works = [group[0].work for group in groups]
    merged: dict[str, tuple[str, float]] = {}
    if not any(work.variant == "sha512" for work in works):
        merged["sha512_block"] = "sha256_block", 1
    if not any(work.command.startswith(_CIPHERING) for work in works):
        merged["cipher_block"] = "sha256_block", 1 / 4
    if not any(len({o.work.out_bytes // _MANY_BYTES for o in group}) > 1 for group in groups):
        merged["out_byte"] = "in_byte", 1
    return merged


def _assumed_costs(known: Mapping[str, Cost]) -> dict[str, Cost]:
    """Return the costs to use unless they were fitted."""
    source = f"{HMAC_PER_COMMAND} times an empty command, the median of TPMScan's chips"
    assumed = {"hmac": _scaled(known["command"], HMAC_PER_COMMAND, "assumed", source)}
    if block := known.get("sha256_block"):
        source = "libtpms's hash for tickets and contexts, for which the chip would use SHA-256"
        assumed["sha512_block"] = _scaled(block, 1, block.basis, source)
    filled = gaps.filled({**assumed, **known})
    wrapping_ms = sum(count * filled[op].time_ms for op, count in _WRAPPING.items())
    source = "not timed: taken to last as long as wrapping an object on this chip"
    return assumed | {"nv_write": Cost(rounded(wrapping_ms, 4), "assumed", source)}


def _scaled(cost: Cost, factor: float, basis: str, source: str) -> Cost:
    return Cost(rounded(factor * cost.time_ms, 4), basis, source)


def _assumed_commands(
    timed: Mapping[tuple[str, str], CommandTime], pricer: Pricer
) -> Iterator[CommandTime]:
    """Yield the commands to state unless they were timed. `pricer` knows only the costs."""

    def priced(work: Work, basis: str, source: str, like: Work | None = None) -> CommandTime:
        return CommandTime(work, Cost(rounded(pricer.charge(like or work).time_ms), basis, source))

    variants = Counter(command for command, _ in timed)
    for command in (*(c for c in _BY_ALGORITHM if variants[c] > 1), "TPM2_EncryptDecrypt"):
        yield priced(_empty(command), "assumed", _UNTIMED)
    for digest in ("sha384", "sha512"):
        if ("TPM2_Hash", digest) not in timed:
            yield priced(_empty("TPM2_SequenceUpdate", digest), "assumed", _UNTIMED)
    for command, variant in timed:
        if command == "TPM2_Sign" and not variant.endswith(":ecdaa"):
            source = "a scheme that the chip signs with: priced by its work alone"
            basis = "assumed" if timed[command, variant].cost.basis == "assumed" else "derived"
            yield priced(_empty("TPM2_VerifySignature", variant), basis, source)
    full_test = _empty("TPM2_SelfTest", "full")
    source = "not timed: taken to be an HMAC, and a signature and its check with RSA and with ECC"
    yield priced(full_test, "assumed", source, replace(full_test, ops=dict.fromkeys(_SELF_TEST, 1)))


def _empty(command: str, variant: str = "") -> Work:
    return Work(command, _HEADER_BYTES, _HEADER_BYTES, {}, variant)


def rounded(time_ms: float, digits: int = 5) -> float:
    return float(f"{time_ms:.{digits}g}")


def command_figure(observation: Observation, basis: str) -> Cost:
    quantiles = observation.quantiles_ms if observation.has_spread else {}
    return _figure(observation, basis, _thinned(quantiles, _STRAIGHT * observation.mean_ms))


def key_cost(observation: Observation, basis: str) -> Cost:
    """Return the cost of an RSA key, from an observation that holds nothing else."""
    samples = observation.samples or 0
    if not observation.has_spread or samples < _LEAST_KEYS:
        return Cost(rounded(observation.mean_ms), basis, observation.source, prime_search=True)
    return _figure(observation, basis, _with_tail(observation.quantiles_ms, samples))


def _figure(observation: Observation, basis: str, quantiles: Mapping[float, float]) -> Cost:
    time_ms = rounded(observation.mean_ms)
    points = {percent: rounded(ms, 4) for percent, ms in sorted(quantiles.items())}
    if not points or not time_ms or points[0] == points[100]:
        return Cost(time_ms, basis, observation.source)
    points |= {0: min(points[0], time_ms), 100: max(points[100], time_ms)}
    return Cost(time_ms, basis, observation.source, quantiles_ms=points)


def _thinned(quantiles: Mapping[float, float], tolerance_ms: float) -> dict[float, float]:
    """Drop the points that a straight line passes anyway (Douglas and Peucker, 1973)."""
    if len(quantiles) <= 2:
        return dict(quantiles)
    (start, low), *inner, (end, high) = points = sorted(quantiles.items())
    offsets = [abs(ms - low - (high - low) * (p - start) / (end - start)) for p, ms in inner]
    if max(offsets) <= tolerance_ms:
        return {start: low, end: high}
    split = offsets.index(max(offsets)) + 1
    halves = dict(points[: split + 1]), dict(points[split:])
    return _thinned(halves[0], tolerance_ms) | _thinned(halves[1], tolerance_ms)


def _with_tail(quantiles: Mapping[float, float], samples: int) -> dict[float, float]:
    """Add points between the last quantiles, where the chance of a longer search falls
    exponentially. Straight lines there would make the longest searches 1.5 times too common.
    """

    def rarity(percent: float) -> float:
        return -math.log(max(1 - percent / 100, 1 / (2 * samples)))

    points = dict(quantiles)
    for (start, low), (end, high) in itertools.pairwise(sorted(quantiles.items())):
        for percent in _TAIL_PERCENTS:
            if start < percent < end and rarity(percent) < rarity(end):
                along = (rarity(percent) - rarity(start)) / (rarity(end) - rarity(start))
                points[percent] = low + along * (high - low)
    return points

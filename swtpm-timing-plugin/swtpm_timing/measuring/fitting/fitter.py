"""Fits a profile: first a cost for each op, then the time of each command that was measured."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from swtpm_timing.errors import InputError
from swtpm_timing.measuring.fitting import assumptions, least_squares, rounding
from swtpm_timing.measuring.fitting.observations import Observation, combined
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler
from swtpm_timing.pricing import BASES, OPS, Pricer, version_of
from swtpm_timing.profiles import CommandTime, Cost, Profile, gaps

_BULK_BYTES = 1024
_PUBLIC_KEY = ("rsa_", "ecc_")
# A key's time is stated as measured only if the op, which several commands share, gives it back.
_KEY_TOLERANCE = 0.02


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
        costs = assumptions.costs(costs) | costs
    costs |= _key_costs(everything, _pricer(costs))
    pricer = _pricer(costs)
    times = [_command_time(group, pricer) for group in groups if group[0].work.rc == 0]
    commands = {time.key: time for time in times if time}
    if tpm2:
        unmeasured = assumptions.commands(commands, pricer)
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
    merged = assumptions.merged_ops(groups) if tpm2 else {}
    costs = {}
    for op, time_ms in least_squares.solve(groups, merged).items():
        evidence = [observation for observation in observations if _shows(observation, op)]
        if evidence:
            best = min(evidence, key=lambda observation: BASES.index(observation.basis))
            source = f"fitted to: {best.source}"
            costs[op] = Cost(rounding.rounded(time_ms, 4), _at_best_derived(best), source)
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
    return {op: rounding.key_cost(key, _at_best_derived(key)) for op, key in pooled.items()}


def _command_time(group: Sequence[Observation], pricer: Pricer) -> CommandTime | None:
    first = group[0]
    basis = _at_best_derived(first) if first.beside else first.basis
    alone = first.less(_time_beside(first, pricer))
    work = replace(first.work, template=None, idle_ms=0.0)
    if not first.prime_search:
        return CommandTime(work, rounding.command_figure(alone, basis), _per_byte(group, pricer))
    time_ms = pricer.charge(work).time_ms
    if abs(time_ms - alone.mean_ms) > _KEY_TOLERANCE * time_ms:
        return None
    return CommandTime(work, Cost(rounding.rounded(time_ms), basis, first.source))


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
    return rounding.rounded(max(slope, 0), 4)

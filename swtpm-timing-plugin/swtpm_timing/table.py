"""Flattens a profile and its options into the table that the plugin reads (preload/table.c)."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from swtpm_timing.errors import InputError
from swtpm_timing.faults import MAX_FAULTS, Fault
from swtpm_timing.options import Options
from swtpm_timing.pricing import Pricer, version_of
from swtpm_timing.profiles import CommandTime, Figure, Profile, gaps, spreads

TRACE_MIB = 1024
"""Where a trace ends unless another limit is given: about four million commands."""

_FIRST_LINE = "swtpm-timing-table 1"


def compile_table(
    profile: Profile,
    options: Options,
    faults: Sequence[Fault] = (),
    *,
    bus_ms: float = 0.0,
    trace_mib: int = TRACE_MIB,
) -> str:
    """Return the table. `bus_ms` is taken off each wait, and a trace ends at `trace_mib`."""
    if len(faults) > MAX_FAULTS:
        raise InputError(f"there are {len(faults)} faults, and at most {MAX_FAULTS} are allowed")
    prices = _price_lines(profile)
    header = {
        "profile": profile.name,
        "digest": _digest(prices),
        "options": asdict(options),
        "faults": list(map(str, faults)),
        "bus_ms": bus_ms,
    }
    options_line = _line(
        "options",
        profile.tpm_version or "either",
        options.seed,
        options.scale,
        options.mode,
        options.variance,
        int(profile.has_energy),
        round(bus_ms * 1e6),
        trace_mib << 20,
        json.dumps(header, separators=(",", ":"))[1:-1],
    )
    return "\n".join([_FIRST_LINE, options_line, *prices, *map(_fault_line, faults), "end\n"])


def header_of(table: str) -> dict[str, Any]:
    """Return the settings that a table names. Raises ValueError for a damaged one."""
    header: dict[str, Any] = json.loads("{" + table[table.index('"') :].partition("\n")[0] + "}")
    return header


def pricer(profile: Profile, options: Options) -> Pricer:
    """Return a pricer that charges as a TPM that has just started with these settings would."""
    return Pricer(compile_table(profile, options))


def digest(profile: Profile) -> str:
    """Return a digest of all that decides a charge. Names, sources and comments are left out."""
    return _digest(_price_lines(profile))


def _digest(prices: list[str]) -> str:
    return "sha256:" + hashlib.sha256("\n".join(prices).encode()).hexdigest()


def _line(*words: object) -> str:
    return " ".join(map(str, words))


def _fault_line(fault: Fault) -> str:
    stall_ns = round((fault.stall_ms or 0) * 1e6)
    chance = 1 if fault.probability is None else fault.probability
    return _line("fault", fault.command, stall_ns, fault.answer or "none", fault.nth or 0, chance)


def _spread(figure: Figure) -> str:
    points = spreads.points(figure)
    return _line(len(points), *(number for point in points for number in point))


def _price_lines(profile: Profile) -> list[str]:
    costs = [
        _line(
            "cost",
            op,
            figure.basis,
            float(figure.time_ms),
            figure.energy_mj or 0.0,
            2 if figure.prime_search else 1,
            figure.pool_primes,
            _spread(figure),
        )
        for op, figure in gaps.filled(profile.costs).items()
    ]
    unfit = [_line("unfit", op) for op in sorted(profile.memory) if not profile.has_room_for(op)]
    return costs + unfit + [line for _, line in sorted(_rule_lines(profile).items())]


def _rule_lines(profile: Profile) -> Mapping[tuple[str, str], str]:
    """Work each correction out under the costs of the profile that states the command's time.

    A profile that extends it with a faster RSA engine then has faster commands too.
    """
    inherited = profile.parent.commands if profile.parent else {}
    own = [time for key, time in profile.commands.items() if time is not inherited.get(key)]
    lines = dict(_rule_lines(profile.parent)) if profile.parent else {}
    if own:
        costs = {op: replace(figure, pool_primes=0) for op, figure in profile.costs.items()}
        costs_only = pricer(Profile(profile.name, costs), Options(variance="mean"))
        for time in own:
            lines.update(_rules(time, costs_only))
    return lines


def _rules(time: CommandTime, costs_only: Pricer) -> Iterator[tuple[tuple[str, str], str]]:
    work = costs_only.charge(time.work)
    figure, in_bytes = time.figure, time.work.in_bytes
    numbers = _line(
        figure.time_ms - work.time_ms - time.in_byte_ms * in_bytes,
        (figure.energy_mj or 0.0) - work.energy_mj - time.in_byte_mj * in_bytes,
        time.in_byte_ms,
        time.in_byte_mj,
        work.time_ms,
        _spread(figure),
    )
    command, variant = time.key
    yield time.key, _line("rule", command, variant or "-", figure.basis, numbers)
    if version_of(command) == "1.2":
        # The correction holds inside a transport session too, where nobody has measured it.
        wrapped = ("TPM_ExecuteTransport", f"{command}:{variant}".rstrip(":"))
        basis = "assumed" if figure.basis == "assumed" else "derived"
        yield wrapped, _line("rule", *wrapped, basis, numbers)

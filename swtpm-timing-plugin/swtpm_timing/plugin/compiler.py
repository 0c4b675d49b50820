"""Flattens a profile and its options into the table that the plugin reads (preload/table.c)."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from swtpm_timing.errors import InputError
from swtpm_timing.faults import MAX_FAULTS, Fault
from swtpm_timing.options import Options
from swtpm_timing.pricing import Pricer, version_of
from swtpm_timing.profiles import CommandTime, Cost, Profile, digest, gaps, spreads

TRACE_MIB = 1024
"""Where a trace ends unless another limit is given: about four million commands."""

_FIRST_LINE = "swtpm-timing-table 1"
_MAX_BYTES = 4 << 20  # TABLE_MAX_BYTES of preload/table.h


def compile_settings(
    profile: Profile,
    options: Options,
    faults: Sequence[Fault] = (),
    *,
    tpm_version: str | None = None,
    bus_ms: float = 0.0,
    trace_mib: int = TRACE_MIB,
) -> str:
    """Return the table, once profile and faults are seen to fit a TPM of `tpm_version`, if given.

    `bus_ms` is taken off each wait, and a trace ends at `trace_mib`.
    """
    if tpm_version:
        profile.require_version(tpm_version)
        for fault in faults:
            fault.require_version(tpm_version)
    if len(faults) > MAX_FAULTS:
        raise InputError(f"there are {len(faults)} faults, and at most {MAX_FAULTS} are allowed")
    header = {
        "profile": profile.name,
        "digest": digest(profile),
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
    lines = [_FIRST_LINE, options_line, *_price_lines(profile), *map(_fault_line, faults), "end\n"]
    text = "\n".join(lines)
    if len(text) > _MAX_BYTES:
        raise InputError(f"profile {profile.name} has more quantiles than the plugin can hold")
    return text


def same_plugin_reads(first: str, second: str) -> bool:
    """Return whether the tables, perhaps of two releases, have one version and the same ops."""

    def needs(table: str) -> tuple[str, set[str]]:
        return table.partition("\n")[0], set(re.findall(r"^cost (\S+)", table, re.MULTILINE))

    return needs(first) == needs(second)


def header_of(table: str) -> dict[str, Any]:
    """Return the settings that a table names. Raises ValueError for a damaged one."""
    header: dict[str, Any] = json.loads("{" + table[table.index('"') :].partition("\n")[0] + "}")
    return header


def pricer(profile: Profile, options: Options) -> Pricer:
    """Return a pricer that charges as a TPM that has just started with these settings would."""
    return Pricer(compile_settings(profile, options))


def _line(*words: object) -> str:
    return " ".join(map(str, words))


def _fault_line(fault: Fault) -> str:
    stall_ns = round((fault.stall_ms or 0) * 1e6)
    chance = 1 if fault.probability is None else fault.probability
    return _line("fault", fault.command, stall_ns, fault.answer or "none", fault.nth or 0, chance)


def _spread(cost: Cost) -> str:
    points = spreads.points(cost)
    return _line(len(points), *(number for point in points for number in point))


def _price_lines(profile: Profile) -> list[str]:
    costs = [
        _line(
            "cost",
            op,
            cost.basis,
            float(cost.time_ms),
            cost.energy_mj or 0.0,
            2 if cost.prime_search else 1,
            cost.pool_primes,
            _spread(cost),
        )
        for op, cost in gaps.filled(profile.costs).items()
    ]
    unfit = [_line("unfit", op) for op in profile.ops_exceeding_ram]
    return costs + unfit + [line for _, line in sorted(_rule_lines(profile).items())]


def _rule_lines(profile: Profile) -> Mapping[tuple[str, str], str]:
    """Work each correction out under the costs of the profile that states the command's time.

    A profile that extends it with a faster RSA engine then has faster commands too.
    """
    lines: dict[tuple[str, str], str] = {}
    for ancestor in profile.lineage:
        if own := ancestor.own_commands:
            costs = {op: replace(cost, pool_primes=0) for op, cost in ancestor.costs.items()}
            costs_only = pricer(Profile(ancestor.name, costs), Options(variance="mean"))
            for time in own:
                lines.update(_rules(time, costs_only))
    return lines


def _rules(time: CommandTime, costs_only: Pricer) -> Iterator[tuple[tuple[str, str], str]]:
    work = costs_only.charge(time.work)
    cost, in_bytes = time.cost, time.work.in_bytes
    numbers = _line(
        cost.time_ms - work.time_ms - time.in_byte_ms * in_bytes,
        (cost.energy_mj or 0.0) - work.energy_mj - time.in_byte_mj * in_bytes,
        time.in_byte_ms,
        time.in_byte_mj,
        work.time_ms,
        _spread(cost),
    )
    command, variant = time.key
    yield time.key, _line("rule", command, variant or "-", cost.basis, numbers)
    if version_of(command) == "1.2":
        # The correction holds inside a transport session too, where nobody has measured it.
        wrapped = ("TPM_ExecuteTransport", f"{command}:{variant}".rstrip(":"))
        basis = "assumed" if cost.basis == "assumed" else "derived"
        yield wrapped, _line("rule", *wrapped, basis, numbers)

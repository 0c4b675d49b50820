"""Compiles a profile and its settings into the text that preload/price/settings.c reads."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from swtpm_timing.errors import InputError
from swtpm_timing.faults import MAX_FAULTS, Fault
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.pricing import Pricer, version_of
from swtpm_timing.profiles import (
    CommandTime,
    Cost,
    Profile,
    abilities,
    digest,
    gaps,
    spreads,
    store,
)
from swtpm_timing.profiles.model import persona_digest
from swtpm_timing.profiles.persona import Persona

REVISION = 2  # SETTINGS_REVISION of preload/price/settings.h

_FIRST_LINE = "swtpm-timing-table 1"
_EXCEEDS_RAM = "unfit"
_MAX_BYTES = 4 << 20  # SETTINGS_MAX_BYTES of preload/price/settings.h


def compile_settings(profile: Profile, settings: Settings, tpm_version: str | None = None) -> str:
    """Return the text. With `tpm_version`, first check that the profile and faults suit it."""
    options, faults = settings.options, settings.faults
    bus_ms = options.bus_ms or 0.0
    if tpm_version:
        profile.require_version(tpm_version)
        for fault in faults:
            fault.require_version(tpm_version)
    if len(faults) > MAX_FAULTS:
        raise InputError(f"there are {len(faults)} faults, and at most {MAX_FAULTS} are allowed")
    header = {
        "profile": profile.name,
        "digest": digest(profile),
        "options": options.pricing,
        "faults": list(map(str, faults)),
        "bus_ms": bus_ms,
    }
    if profile.mldsa_variant:
        header["mldsa_variant"] = profile.mldsa_variant
    persona_lines: list[str] = []
    if tpm_version == "1.2" and options.pcr_banks:
        raise InputError("pcr_banks is for a TPM 2.0, and this is a TPM 1.2")
    if tpm_version == "1.2" and options.persona:
        settings.persona_of(profile)
        raise InputError("only a TPM 2.0 can have a persona, and this is a TPM 1.2")
    if tpm_version != "1.2" and (persona := settings.persona_of(profile)):
        header["persona"] = persona_digest(persona)
        persona_lines = [*_persona_lines(persona)]
    options_line = _line(
        "options",
        profile.tpm_version or "either",
        options.seed,
        options.scale,
        options.mode,
        options.variance,
        int(profile.has_energy),
        round(bus_ms * 1e6),
        options.trace_mib << 20,
        json.dumps(header, separators=(",", ":"))[1:-1],
    )
    if "prices" not in profile.worked_out:
        profile.worked_out["prices"] = "\n".join(_price_lines(profile))
    lines = [_FIRST_LINE, options_line, profile.worked_out["prices"], *map(_fault_line, faults)]
    lines += _timeout_lines(tpm_version) if settings.has_timeouts else ()
    text = "\n".join([*lines, *persona_lines, "end\n"])
    if len(text) > _MAX_BYTES:
        raise InputError(f"profile {profile.name} has more quantiles than the plugin can hold")
    return text


def header_of(compiled: str) -> dict[str, Any]:
    """Return the profile and options that a text names. Raises ValueError if it is damaged."""
    members = compiled[compiled.index('"') :].partition("\n")[0]
    header: dict[str, Any] = json.loads(f"{{{members}}}")
    return header


def pricer(profile: Profile, options: Options) -> Pricer:
    """Return a pricer that charges as a TPM that has just started with these settings would."""
    return Pricer(compile_settings(profile, Settings(options=replace(options, persona=False))))


def _line(*words: object) -> str:
    return " ".join(map(str, words))


def _fault_line(fault: Fault) -> str:
    stall_ns = round((fault.stall_ms or 0) * 1e6)
    chance = 1 if fault.probability is None else fault.probability
    pcrs = 0 if fault.extend_pcr is None else 1 << fault.extend_pcr
    return _line(
        *("fault", fault.command, stall_ns, fault.answer or "none", *fault.codes),
        *(
            fault.nth or 0,
            chance,
            pcrs,
            math.ceil((fault.for_ms or 0) * 1e6),
            int(bool(fault.until)),
        ),
    )


def _persona_lines(persona: Persona) -> Iterator[str]:
    """What is not known of the chip is allowed."""
    for kind, one in persona.lists.items():
        names = one.those(True) + one.those(None) if one.is_complete else one.those(False)
        numbers = (abilities.number_of(kind, name) for name in names)
        yield _line("list", kind, "only" if one.is_complete else "lacks", len(names), *numbers)
    numbers_of = abilities.IDENTITY | abilities.QUIRKS | abilities.LIMITS | abilities.ROOM
    for name, value in persona.values.items():
        if name in numbers_of:
            is_limit = name in abilities.LIMITS or name in abilities.ROOM
            yield _line("limit" if is_limit else "identity", numbers_of[name], value)
    unlisted = [numbers_of[name] for name in persona.items_of("unlisted_properties") or ()]
    yield _line("list", "limits", "lacks", len(unlisted), *unlisted)


def _timeout_lines(tpm_version: str | None) -> Iterator[str]:
    """The first guest of each version is the Linux that most machines run."""
    guests = store.figures("guest-time-limits")["guest"]
    linux = next(one for one in guests if one["tpm_version"] == tpm_version)
    for command, limit_ms in {**linux["commands_ms"], "*": linux["other_ms"]}.items():
        yield _line("timeout", command, limit_ms * 10**6)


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
    too_large = [_line(_EXCEEDS_RAM, op) for op in profile.ops_exceeding_ram]
    inflated = [_line("inflated", float(profile.inflated_ms))] * bool(profile.inflated_ms)
    return costs + too_large + inflated + [line for _, line in sorted(_rule_lines(profile).items())]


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

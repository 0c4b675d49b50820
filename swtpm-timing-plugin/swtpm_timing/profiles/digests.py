"""Identifies a profile's costs, in a way that no later release may change.

Results, saved VMs and hosts that migrate to each other hold these digests. So a digest is of what
the files say, and never of what this release fills in or works out. A key that a later format adds
must be left out wherever a profile does not use it.
"""

import hashlib
import json
from collections.abc import Mapping

from swtpm_timing.profiles.model import CommandTime, Cost, Profile
from swtpm_timing.profiles.persona import Persona


def digest(profile: Profile) -> str:
    """Return a digest of all that a profile says about charges. Labels and sources are left out."""
    if "digest" not in profile.worked_out:
        profile.worked_out["digest"] = _digest(profile)
    return profile.worked_out["digest"]


def _digest(profile: Profile) -> str:
    commands = {}
    for ancestor in profile.lineage:
        # A command's correction is worked out under the costs of the file that states its time.
        under = _sha256(_costs(ancestor))
        for time in ancestor.own_commands:
            commands[" ".join(time.key)] = _command(time) | {"costs": under}
    # These keys are part of stored digests, so they can never be renamed.
    stated = {"costs": _costs(profile), "commands": commands, "unfit": profile.ops_exceeding_ram}
    return f"sha256:{_sha256(stated)}"


def persona_digest(persona: Persona) -> str:
    """Return a digest of all that a TPM under this persona would answer and refuse."""
    lists = {
        kind: {"only": sorted(one.those(True) + one.those(None))}
        if one.is_complete
        else {"lacks": sorted(one.those(False))}
        for kind, one in persona.lists.items()
    }
    return f"sha256:{_sha256({'lists': lists, 'properties': persona.values})}"


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _costs(profile: Profile) -> dict[str, object]:
    return {op: _cost(cost) for op, cost in profile.costs.items()}


def _command(time: CommandTime) -> dict[str, object]:
    slopes = {"in_byte_ms": time.in_byte_ms, "in_byte_mj": time.in_byte_mj}
    return _cost(time.cost) | _numbers(slopes) | {"work": _numbers(time.work.counts)}


def _cost(cost: Cost) -> dict[str, object]:
    said: dict[str, object] = {"time_ms": _exact(cost.time_ms), "basis": cost.basis}
    if cost.energy_mj is not None:
        said["energy_mj"] = _exact(cost.energy_mj)
    if cost.min_ms is not None:
        said["min_ms"] = _exact(cost.min_ms)
    elif cost.quantiles_ms:
        said["quantiles_ms"] = {_exact(p): _exact(ms) for p, ms in cost.quantiles_ms.items()}
    if cost.prime_search:
        said["pool_primes"] = cost.pool_primes
    return said


def _numbers(values: Mapping[str, float]) -> dict[str, object]:
    return {name: _exact(value) for name, value in values.items() if value}


def _exact(number: float) -> str:
    return float(number).hex()

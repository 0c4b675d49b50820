"""What a profile is, whichever kind of file it came from, and its digest.

Results, saved VMs and hosts that migrate to each other hold these digests. So a digest is of what
the files say, and never of what this release fills in or works out. A key that a later format adds
must be left out wherever a profile does not use it.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from swtpm_timing.errors import InputError
from swtpm_timing.pricing import Work
from swtpm_timing.profiles.persona import Persona, plain_items


@dataclass(frozen=True)
class Cost:
    """A mean time, how it varies, and where it comes from.

    `quantiles_ms` maps percentiles, from 0 to 100, to times. With `prime_search` the time is
    that of finding two primes, of which the chip keeps `pool_primes` ready while it is idle.
    With `min_ms`, the time of one attempt at a signature, the quantiles were worked out from it.
    """

    time_ms: float
    basis: str
    source: str
    energy_mj: float | None = None
    quantiles_ms: Mapping[float, float] = field(default_factory=dict)
    prime_search: bool = False
    pool_primes: int = 0
    min_ms: float | None = None

    def scaled(self, factor: float, basis: str, source: str) -> "Cost":
        """Return the cost of other work, which is `factor` times this work and has no pool."""
        return replace(
            self,
            time_ms=self.time_ms * factor,
            energy_mj=None if self.energy_mj is None else self.energy_mj * factor,
            quantiles_ms={percent: ms * factor for percent, ms in self.quantiles_ms.items()},
            pool_primes=0,
            min_ms=None if self.min_ms is None else self.min_ms * factor,
            basis=basis,
            source=source,
        )


@dataclass(frozen=True)
class CommandTime:
    """The whole time of a command that did `work`.

    What the costs of that work leave over is added whenever the command succeeds. `in_byte_ms`
    and `in_byte_mj` are added too, for each byte by which a request is longer than this one.
    """

    work: Work
    cost: Cost
    in_byte_ms: float = 0.0
    in_byte_mj: float = 0.0

    @property
    def key(self) -> tuple[str, str]:
        return self.work.command, self.work.variant


@dataclass(frozen=True)
class Memory:
    """The working memory of one op."""

    size_bytes: int
    basis: str
    source: str


@dataclass(frozen=True)
class Profile:
    """A chip. `costs` and `commands` hold what is stated, here or in the profile it extends."""

    name: str
    costs: Mapping[str, Cost]
    commands: Mapping[tuple[str, str], CommandTime] = field(default_factory=dict)
    tpm_version: str | None = None
    vendor: str | None = None
    model: str | None = None
    firmware: str | None = None
    description: str | None = None
    path: Path | None = None
    parent: "Profile | None" = None
    memory: Mapping[str, Memory] = field(default_factory=dict)
    ram_bytes: int | None = None
    persona: Persona | None = None
    inflated_ms: float = 0.0  # so much of each time may be the measuring host's, and not the chip's
    mldsa_variant: str | None = None
    what_if: bool = False  # It is no chip that can be bought. This is not inherited.
    # What takes long to work out from the rest. `replace` starts with none of it.
    worked_out: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def has_room_for(self, op: str) -> bool:
        if self.ram_bytes is None or op not in self.memory:
            return True
        return self.memory[op].size_bytes <= self.ram_bytes

    @property
    def ops_exceeding_ram(self) -> list[str]:
        return [op for op in sorted(self.memory) if not self.has_room_for(op)]

    @property
    def lineage(self) -> list["Profile"]:
        """The profiles that this one extends, from the farthest on, and then itself."""
        return [*(self.parent.lineage if self.parent else []), self]

    @property
    def own_commands(self) -> list[CommandTime]:
        """Those that are stated here, even if they equal those that would be inherited."""
        inherited = self.parent.commands if self.parent else {}
        return [time for key, time in self.commands.items() if time is not inherited.get(key)]

    @property
    def is_alias(self) -> bool:
        """Whether it is only another name for the profile that it extends."""
        if not (parent := self.parent):
            return False
        own = {name: getattr(parent, name) for name in ("name", "description", "path", "parent")}
        return replace(self, **own) == parent

    @property
    def has_times(self) -> bool:
        return any(one.time_ms for one in self.costs.values())

    @property
    def has_energy(self) -> bool:
        return self.costs["command"].energy_mj is not None

    @property
    def labels(self) -> dict[str, str | None]:
        """The fields that name the chip."""
        return {
            "name": self.name,
            "tpm_version": self.tpm_version,
            "vendor": self.vendor,
            "model": self.model,
            "firmware": self.firmware,
            "description": self.description,
            "extends": self.parent.name if self.parent else None,
        }

    def require_version(self, tpm_version: str) -> None:
        if self.tpm_version not in (None, tpm_version):
            raise InputError(
                f"profile {self.name} is for TPM {self.tpm_version}, but this is a TPM"
                f" {tpm_version}; `swtpm-timing profiles list` gives each profile's version"
            )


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
    items = {part: plain_items(one) for part, one in persona.items.items()}
    return f"sha256:{_sha256({'lists': lists, 'properties': persona.values, **items})}"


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

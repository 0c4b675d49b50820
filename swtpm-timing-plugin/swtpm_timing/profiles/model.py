"""What a profile is, whichever kind of file it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from swtpm_timing.errors import InputError
from swtpm_timing.pricing import Work
from swtpm_timing.profiles.persona import Persona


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

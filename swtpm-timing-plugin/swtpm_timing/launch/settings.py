"""All that can be asked of a timed TPM."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile, store
from swtpm_timing.profiles.persona import Persona


@dataclass(frozen=True)
class Settings:
    """In a domain's XML, `profile` and `extensions` are names only: the hook runs as root."""

    profile: str = ""
    options: Options = field(default_factory=Options)
    trace: bool = False
    faults: tuple[Fault, ...] = ()
    extensions: tuple[str, ...] = ()
    # A new TPM 2.0 is as libtpms makes it, as the chip comes, or has EK certificates in any case.
    start: Literal["blank", "chip", "machine"] = "chip"
    has_timeouts: bool = False  # where no kernel is there to give up on a command

    def with_options(self, values: Mapping[str, Any]) -> "Settings":
        return replace(self, options=replace(self.options, **values))

    def persona_of(self, profile: Profile) -> Persona | None:
        """Return the persona that is in force. Asking for one that a profile lacks is an error."""
        if self.options.persona is None:
            return profile.persona
        return store.persona_of(profile) if self.options.persona else None

    def resolved(self, profile: Profile | None) -> "Settings":
        """Return these settings with the persona spelt out if it is on, as results record it."""
        is_on = profile and self.persona_of(profile)
        return self.with_options({"persona": True}) if is_on else self

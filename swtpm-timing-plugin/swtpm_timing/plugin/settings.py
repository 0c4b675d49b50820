"""All that can be asked of a timed TPM.

A field made with `option` is at once a flag, an XML attribute, a study's key and a keyword of the
pytest marker: each of those goes through `OPTIONS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from swtpm_timing.faults import Fault
from swtpm_timing.options import PRICING_OPTIONS, Options, declared, option, typed


@dataclass(frozen=True)
class Settings:
    """In a domain's XML, `profile` and `extensions` are names only: the hook runs as root."""

    profile: str = ""
    options: Options = field(default_factory=Options)
    trace: bool = False
    faults: tuple[Fault, ...] = ()
    bus_ms: float | None = option(
        None,
        "Take this off each wait, for the time that a VM's virtual bus adds.",
        kind=float,
        most=1000,
    )
    trace_mib: int = option(1024, "End the trace at this size.", least=1, most=1 << 30)
    extensions: tuple[str, ...] = ()
    persona: bool = option(False, "Answer as the chip does, and refuse what it lacks.")

    def __post_init__(self) -> None:
        for name in OPTIONS.keys() - PRICING_OPTIONS.keys():
            OPTIONS[name].check(getattr(self, name))

    def with_options(self, values: Mapping[str, Any]) -> "Settings":
        pricing = {name: value for name, value in values.items() if name in PRICING_OPTIONS}
        others = {name: value for name, value in values.items() if name not in pricing}
        return replace(self, options=replace(self.options, **pricing), **others)

    def with_texts(self, texts: Mapping[str, str]) -> "Settings":
        """The same, for values as people type them."""
        types = {name: one.kind for name, one in OPTIONS.items()}
        return self.with_options(typed({k: v.lower() for k, v in texts.items()}, types, "option"))

    @property
    def chosen(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = vars(self.options) | vars(self)
        return {name: values[name] for name, one in OPTIONS.items() if values[name] != one.default}

    @property
    def other_options(self) -> dict[str, Any]:
        """Those of `chosen` that are not in `options`. A running VM cannot change them."""
        return {name: value for name, value in self.chosen.items() if name not in PRICING_OPTIONS}


OPTIONS = PRICING_OPTIONS | declared(Settings)

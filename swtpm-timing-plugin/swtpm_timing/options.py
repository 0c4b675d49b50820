"""The options of a timed TPM.

Each field of `Options` is at once a flag, an XML attribute, a study's key and a keyword of the
pytest marker: all of those are made from `OPTIONS`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from swtpm_timing.errors import InputError, suggestion

MODES = ("delay", "account")
MAX_SEED = 2**64 - 1
TCG_BUS_MS = 1.2
PCR_BANKS = {"sha1": 0x04, "sha256": 0x0B, "sha384": 0x0C, "sha512": 0x0D}
"""Those that libtpms has, with their algorithms' numbers."""

_SWITCH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


@dataclass(frozen=True)
class Option:
    """All that a flag, an XML attribute, a study's key and a pytest marker need of an option."""

    name: str
    default: Any
    help: str
    kind: type
    least: int = 0
    most: float = math.inf
    choices: tuple[str, ...] = ()

    def check(self, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"{self.name} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.kind in (int, float) and value is not None and not self.least <= value <= self.most:
            raise InputError(f"{self.name} must be from {self.least} to {self.most}, not {value}")


def option(default: Any, help: str, kind: type | None = None, **limits: Any) -> Any:
    """Declare a field of a dataclass as an option. `limits` are the last fields of `Option`."""
    return field(default=default, metadata={"help": help, "kind": kind or type(default), **limits})


def _listed_banks(text: str) -> str:
    """Return one spelling for each set of banks, however it is typed or listed."""
    named = {word.replace("-", "") for word in re.findall(r"[\w-]+", text.lower())}
    if not named or named - PCR_BANKS.keys():
        raise InputError(f"pcr_banks must be one or more of {', '.join(PCR_BANKS)}, not {text!r}")
    return ",".join(bank for bank in PCR_BANKS if bank in named)


@dataclass(frozen=True)
class Options:
    """How a profile is applied. A `persona` of None means on, if the profile has one."""

    seed: int = option(0, "Seed of the sampled times.", most=MAX_SEED)
    scale: float = option(1.0, "Multiply every charge by this.", most=10**6)
    mode: str = option("delay", "Wait (delay), or only price and trace (account).", choices=MODES)
    variance: str = option(
        "sampled",
        "Draw each time, or take its mean or its worst.",
        choices=("sampled", "mean", "worst"),
    )
    bus_ms: float | None = option(
        None,
        "Take this off each wait, for the time that a VM's virtual bus adds.",
        kind=float,
        most=1000,
    )
    trace_mib: int = option(1024, "End the trace at this size.", least=1, most=1 << 30)
    persona: bool | None = option(
        None,
        "Answer as the chip does, and refuse what it lacks. On if the profile has a persona.",
        kind=bool,
    )
    pcr_banks: str | None = option(
        None,
        "The active PCR banks of a new TPM, such as sha1,sha256. By default the chip's usual ones.",
        kind=str,
    )

    def __post_init__(self) -> None:
        if self.pcr_banks is not None:
            object.__setattr__(self, "pcr_banks", _listed_banks(str(self.pcr_banks)))
        for one in OPTIONS.values():
            one.check(getattr(self, one.name))

    def with_texts(self, texts: Mapping[str, str]) -> "Options":
        """Return these options, changed by values as people type them."""
        types = {name: one.kind for name, one in OPTIONS.items()}
        return replace(self, **typed({k: v.lower() for k, v in texts.items()}, types, "option"))

    @property
    def chosen(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != OPTIONS[name].default}

    @property
    def pricing(self) -> dict[str, Any]:
        """The options that decide the charges and waits, as a trace's header has them."""
        return {name: getattr(self, name) for name in PRICING_OPTIONS}

    @property
    def others(self) -> dict[str, Any]:
        """The rest of `chosen`, as results store it. A running TPM cannot change these."""
        chosen = self.chosen.items()
        return {k: v for k, v in chosen if k not in PRICING_OPTIONS and v is not False}


OPTIONS = {one.name: Option(one.name, one.default, **one.metadata) for one in fields(Options)}
PRICING_OPTIONS = {name: OPTIONS[name] for name in ("seed", "scale", "mode", "variance")}


def typed(texts: Mapping[str, str], types: Mapping[str, type], noun: str) -> dict[str, Any]:
    """Turn named texts into values. An unknown name, or a text of the wrong type, is refused."""
    values: dict[str, Any] = {}
    for name, text in texts.items():
        if name not in types:
            hint = suggestion(name, types) or f" (there are {', '.join(types)})"
            raise InputError(f"unknown {noun} {name!r}{hint}")
        kind = types[name]
        try:
            values[name] = _SWITCH[text.strip().lower()] if kind is bool else kind(text.strip())
        except (KeyError, ValueError):
            wanted = {bool: "yes or no", int: "a whole number"}.get(kind, "a number")
            raise InputError(f"{name} must be {wanted}, not {text!r}") from None
    return values

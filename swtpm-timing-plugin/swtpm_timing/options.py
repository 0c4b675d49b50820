"""How an option of a timed TPM is declared, and the four that decide what it is charged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from swtpm_timing.errors import InputError, suggestion

MODES = ("delay", "account")
MAX_SEED = 2**64 - 1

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


def declared(cls: type) -> dict[str, Option]:
    found = (Option(one.name, one.default, **one.metadata) for one in fields(cls) if one.metadata)
    return {one.name: one for one in found}


@dataclass(frozen=True)
class Options:
    """How a profile is applied.

    Stored results are identified by these four, so a new option belongs in `plugin.Settings`.
    """

    seed: int = option(0, "Seed of the sampled times.", most=MAX_SEED)
    scale: float = option(1.0, "Multiply every charge by this.", most=10**6)
    mode: str = option("delay", "Wait (delay), or only price and trace (account).", choices=MODES)
    variance: str = option(
        "sampled",
        "Draw each time, or take its mean or its worst.",
        choices=("sampled", "mean", "worst"),
    )

    def __post_init__(self) -> None:
        for one in PRICING_OPTIONS.values():
            one.check(getattr(self, one.name))


PRICING_OPTIONS = declared(Options)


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

"""The options of a timed TPM. The command line, the domain XML and traces share them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from swtpm_timing.errors import InputError, suggestion

MODES = ("delay", "account")
VARIANCES = ("sampled", "mean", "worst")
MAX_SEED = 2**64 - 1
MAX_SCALE = 1e6


@dataclass(frozen=True)
class Options:
    """How a profile is applied. `scale` multiplies every charge; `account` does not wait."""

    seed: int = 0
    scale: float = 1.0
    mode: str = "delay"
    variance: str = "sampled"

    def __post_init__(self) -> None:
        if not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"seed must be from 0 to {MAX_SEED}, not {self.seed}")
        if not 0 <= self.scale <= MAX_SCALE:
            raise InputError(f"scale must be from 0 to {MAX_SCALE:.0f}, not {self.scale}")
        for name, value, allowed in (
            ("mode", self.mode, MODES),
            ("variance", self.variance, VARIANCES),
        ):
            if value not in allowed:
                raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")

    @classmethod
    def parse(cls, texts: Mapping[str, str]) -> "Options":
        """Make options from their names and values as text, such as XML attributes."""
        return cls(**typed(texts, get_type_hints(cls), "option"))


def typed(texts: Mapping[str, str], types: Mapping[str, type], noun: str) -> dict[str, Any]:
    """Turn named texts into values, refusing an unknown name or a number that is none."""
    values: dict[str, Any] = {}
    for name, text in texts.items():
        if name not in types:
            hint = suggestion(name, types) or f" (there are {', '.join(types)})"
            raise InputError(f"unknown {noun} {name!r}{hint}")
        try:
            values[name] = types[name](text.strip())
        except ValueError:
            kind = "a whole number" if types[name] is int else "a number"
            raise InputError(f"{name} must be {kind}, not {text!r}") from None
    return values

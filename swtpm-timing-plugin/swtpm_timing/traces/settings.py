"""Keeps traces that were recorded with different settings out of one total."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field

from swtpm_timing.errors import InputError
from swtpm_timing.traces.reader import Trace

# These change what happened or which times were drawn, but not what a command costs.
_HARMLESS = ("seed", "mode", "faults")
_REPRICE = "`trace reprice` prices them all alike"


def require_alike(traces: Sequence[Trace], but: Collection[str] = ()) -> None:
    """Refuse traces whose charges mean different things, and warn of any lesser difference."""
    first, *others = traces
    ours = _settings(first)
    for name in ours:
        other = next((one for one in others if _settings(one)[name] != ours[name]), None)
        if not other or name in but:
            continue
        difference = (
            f"{first.path} and {other.path} differ in their {name}"
            f" ({ours[name] or 'none'} and {_settings(other)[name] or 'none'})"
        )
        if name not in _HARMLESS:
            hint = "" if name == "persona" else f"; {_REPRICE}"
            raise InputError(f"{difference}, so they cannot be added up{hint}")
        warnings.warn(difference, stacklevel=2)


def _settings(trace: Trace) -> dict[str, object]:
    header = trace.header
    # Two names with one digest are the same chip. The names only make a better message.
    return {
        "profile": _Chip(header["profile"], header["digest"]),
        "persona": header.get("persona"),
        **{name: str(value) for name, value in asdict(trace.options).items()},
        "faults": header.get("faults") or None,
    }


@dataclass(frozen=True)
class _Chip:
    name: str = field(compare=False)
    digest: str

    def __str__(self) -> str:
        return f"{self.name} with the digest {self.digest:.15}"

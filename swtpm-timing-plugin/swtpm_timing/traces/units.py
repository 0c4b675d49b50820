"""Formats times for use in sentences."""

from collections.abc import Sequence


def duration(ms: float) -> str:
    if abs(ms) >= 1000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:.0f} ms" if abs(ms) >= 10 else f"{ms:.1f} ms"


def listing(names: Sequence[str], most: int = 4) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

"""The range of the real chip's mean time. docs/accuracy.md has the method."""

import functools
import math
from collections.abc import Callable, Collection, Mapping

import msgspec

from swtpm_timing.profiles import store

FILE = store.FOLDER / "ranges.json"

KINDS = ("rsa-primary", "rsa-key", "public-key", "swap", "other")

Widths = Mapping[str, Mapping[str, tuple[float, float]]]
"""By kind and basis: the least and the most that the real time is of the mean charge."""


class Tables(msgspec.Struct, frozen=True):
    """`widths` are those `of_tpmscan`, widened where the field's times ask for it."""

    widths: Widths
    of_tpmscan: Widths
    tpmscan_inside_percent: float
    field_inside_percent: float  # of published times of real software, each left out in turn


@functools.cache
def tables() -> Tables:
    return msgspec.json.decode(FILE.read_bytes(), type=Tables)


def shipped() -> Widths:
    return tables().widths


def kind_of(command: str, ops: Collection[str]) -> str:
    for prefixes, kind in (
        ("rsa_derive", "rsa-primary"),
        ("rsa_keygen", "rsa-key"),
        (("rsa_", "ecc_", "mldsa_"), "public-key"),
    ):
        if any(op.startswith(prefixes) for op in ops):
            return kind
    return "swap" if command.startswith("TPM2_Context") else "other"


def around(
    widths: Mapping[str, tuple[float, float]],
    basis: str,
    charged_ms: float,
    assumed_ms: float,
    mean_ms: float,
    inflated_ms: float = 0.0,
) -> tuple[float, float]:
    """Return the range about the mean of commands of one kind, given that kind's widths."""
    low, high = widths["measured" if basis == "measured" else "derived"]
    share = min(assumed_ms / charged_ms, 1) if charged_ms else 0
    low += share * (widths["assumed"][0] - low)
    high += share * (widths["assumed"][1] - high)
    return max(mean_ms - inflated_ms, 0) * min(low, 1), mean_ms * max(high, 1)


def shown(low_ms: float, high_ms: float) -> str:
    """Return a range in two digits, rounded outwards."""
    return f"{_two_digits(low_ms, math.floor)} to {_two_digits(high_ms, math.ceil)}"


def ceiling(operations: float | None, mean_ms: float, low_ms: float, high_ms: float) -> str | None:
    """Return how many operations a second the TPM allows, with the range."""
    if not (operations and low_ms):
        return None
    rate, least, most = (1000 * operations / ms for ms in (mean_ms, high_ms, low_ms))
    return f"{about(rate)} ({shown(least, most)})"


def rounded_up(ms: float) -> float:
    return float(_two_digits(ms, math.ceil).replace(",", ""))


def about(ms: float) -> str:
    """Return a time in the two digits that are known of it."""
    return _two_digits(ms, round)


def _two_digits(ms: float, rounding: Callable[[float], int]) -> str:
    if ms <= 0:
        return "0"
    power = math.floor(math.log10(ms)) - 1
    return f"{rounding(round(ms / 10**power, 9)) * 10.0**power:,.{max(0, -power)}f}"


def how_often() -> str:
    """Say how far validation bears a range out."""
    percent = tables().field_inside_percent
    return f"Such ranges held {percent:.0f}% of the published times of real software."

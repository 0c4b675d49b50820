"""Where the real chip's mean time should lie, 9 times in 10. docs/accuracy.md has the method."""

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Mapping

import msgspec

from swtpm_timing._support import paths
from swtpm_timing.pricing import BASES, totals

FILE = paths.DATA / "measurements" / "ranges.json"

KINDS = ("rsa-primary", "rsa-key", "public-key", "swap", "other")

Widths = Mapping[str, Mapping[str, tuple[float, float]]]
"""By kind and basis: the least and the most that the real time is of the mean charge."""


class Tables(msgspec.Struct, frozen=True):
    """`widths` are those `of_tpmscan`, widened where the field's times ask for it."""

    widths: Widths
    of_tpmscan: Widths
    tpmscan_inside_percent: float


@functools.cache
def tables() -> Tables:
    return msgspec.json.decode(FILE.read_bytes(), type=Tables)


def shipped() -> Widths:
    return tables().widths


def kind_of(command: str, ops: Collection[str]) -> str:
    return _kind_of(command, *ops)


@functools.lru_cache(4096)
def _kind_of(command: str, *ops: str) -> str:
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
    """Return the range of one command, given the widths of its kind. It holds the charge too."""
    line = totals.Line(charged_ms, assumed_ms, mean_ms, inflated_ms, 0, BASES.index(basis))
    ends = totals.range_of(packed(widths), line)
    return ends.low, ends.high


def packed(widths: Mapping[str, tuple[float, float]]) -> "ctypes.Array[totals.Ends]":
    return totals.Widths(*(totals.Ends(*widths[basis]) for basis in BASES))


def shown(low_ms: float, high_ms: float) -> str:
    """Return a range in two digits, rounded outwards."""
    return f"{_two_digits(low_ms, math.floor)} to {_two_digits(high_ms, math.ceil)}"


def about(ms: float) -> str:
    """Return a time in the two digits that are known of it."""
    return _two_digits(ms, round)


def _two_digits(ms: float, rounding: Callable[[float], int]) -> str:
    if ms <= 0:
        return "0"
    power = math.floor(math.log10(ms)) - 1
    return f"{rounding(round(ms / 10**power, 9)) * 10.0**power:,.{max(0, -power)}f}"

"""Works out the widths of the ranges, from the errors in predicting times that were left out."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.papers import validation
from swtpm_timing.papers.validation import (
    Prediction,
    blind_charges,
    covering,
    field_misses,
    ratios_by_kind,
    widened,
)
from swtpm_timing.pricing import BASES
from swtpm_timing.profiles import spreads
from swtpm_timing.traces import ranges
from swtpm_timing.traces.ranges import Widths

_LEAST_ERRORS = 30


def tables(library: Library) -> ranges.Tables:
    predictions = held_out(library)
    of_tpmscan = widths_of(predictions)
    widths = widened(of_tpmscan, field_misses(blind_charges(library)))
    ends = ((one.real_ms / one.charged_ms, *widths[one.kind][one.basis]) for one in predictions)
    inside = statistics.fmean(low <= ratio <= high for ratio, low, high in ends)
    in_field = validation.Score.of(list(validation.rows(library, of_tpmscan))).inside_percent
    return ranges.Tables(widths, of_tpmscan, round(100 * inside, 1), round(in_field, 1))


def held_out(library: Library) -> list[Prediction]:
    """TPMScan's runs: of a machine that was left out, and of a command that was."""
    checks = (validation.without_each_machine, validation.without_each_command)
    return [
        one
        for chip in validation.tpmscan_chips(library)
        for c in checks
        for one in c(library, chip)
    ]


def widths_of(predictions: Iterable[Prediction]) -> Widths:
    """A kind with few errors of its own takes those of all kinds.

    Nobody timed a swap. It is made of the ops that give any derived time, whatever its basis says.
    """
    ratios = ratios_by_kind(predictions)

    def ends(kind: str, basis: str) -> Sequence[float]:
        if kind == "rsa-primary":  # One chip derives the same primes every time.
            return _one_key()
        alike = "derived" if (kind, basis) == ("swap", "assumed") else basis
        return ratios[kind, basis] if ratios[kind, basis][_LEAST_ERRORS:] else ratios[None, alike]

    exact = {kind: dict.fromkeys(BASES, (1.0, 1.0)) for kind in ranges.KINDS}
    return covering(exact, ends)


def _one_key() -> list[float]:
    """Return evenly likely times of a search for two primes, as ratios to their mean."""
    probabilities, ratios = zip(*spreads.prime_search(), strict=True)
    prime = np.interp(np.linspace(0.0025, 0.9975, 200), probabilities, ratios)
    return list(np.add.outer(prime, prime).ravel() / 2)

"""Turns a cost's variation into the quantile function that the plugin draws from."""

import functools
import itertools
import math
from dataclasses import replace

from swtpm_timing.profiles.model import Cost

Points = list[tuple[float, float]]
"""Probabilities from 0 to 1, each with a ratio to the mean. Lines join them."""

# Raj et al., "fTPM: A Software-only Implementation of a TPM Chip", USENIX Security 2016, counted
# the candidates for the primes of 1,000 keys: medians of 232 and 247, and 3,145 at worst.
MEDIAN_CANDIDATES = 240
WORST_CANDIDATES = 3145
MEAN_CANDIDATES = MEDIAN_CANDIDATES / math.log(2)

# FIPS 204, table 1: ML-DSA-44 signs after this many attempts on average. One in 10,000 needs more
# than the most that are drawn here.
MEAN_ATTEMPTS = 4.25
MOST_ATTEMPTS = 35

# The slowest sample keeps at least this share of the last interval: 1 in 1,000 after a p99.
_LEAST_TAIL = 0.1
_MEAN_TOLERANCE = 0.002


def points(cost: Cost) -> Points:
    """Return the spread of a cost, or of one of its two primes; empty if it does not vary."""
    if cost.prime_search:
        return prime_search()
    if not cost.quantiles_ms or not cost.time_ms:
        return []
    line = [(percent / 100, ms / cost.time_ms) for percent, ms in cost.quantiles_ms.items()]
    return _with_true_mean(_with_rare_maximum(line))


def with_attempts(cost: Cost, min_ms: float) -> Cost:
    """Spread a signature's time over whole attempts, each accepted with one probability.

    `min_ms` is the time when the first is. Each further attempt adds the same.
    """
    attempt_ms = (cost.time_ms - min_ms) / (MEAN_ATTEMPTS - 1)
    edges = [100 * (1 - (1 - 1 / MEAN_ATTEMPTS) ** done) for done in range(MOST_ATTEMPTS)]
    quantiles = {}
    for rejected, (low, high) in enumerate(itertools.pairwise([*edges, 100.0])):
        start = round(low + 1e-6, 6) if rejected else 0.0
        quantiles[start] = quantiles[round(high, 6)] = min_ms + rejected * attempt_ms
    return replace(cost, quantiles_ms=quantiles, min_ms=min_ms)


@functools.cache
def prime_search() -> Points:
    """Each candidate is prime with one probability, so their number is geometric."""
    return [
        (
            round(1 - 2 ** (-candidates / MEDIAN_CANDIDATES), 9),
            round(candidates / MEAN_CANDIDATES, 9),
        )
        for candidates in range(0, WORST_CANDIDATES, 25)
    ] + [(1.0, round(WORST_CANDIDATES / MEAN_CANDIDATES, 9))]


def _mean(line: Points) -> float:
    return sum((p2 - p1) * (r1 + r2) / 2 for (p1, r1), (p2, r2) in itertools.pairwise(line))


def _with_rare_maximum(line: Points) -> Points:
    """Bend the last interval until the mean is the measured one, or as near as it can be.

    A maximum is often one outlier, and a straight line up to it would make it common.
    """
    mean = _mean(line)
    (start, low), (end, high) = line[-2:]
    tail = (end - start) * (high - low) / 2
    if mean <= 1 or tail == 0:
        return line
    kept = max(1 - (mean - 1) / tail, _LEAST_TAIL)
    return [*line[:-1], (max(start, end - kept * (end - start)), low), line[-1]]


def _with_true_mean(line: Points) -> Points:
    """If the mean is still off, curve every interval alike. Each quantile stays where it is."""
    intervals = list(itertools.pairwise(line))
    room = sum((p2 - p1) * (r2 - r1) for (p1, r1), (p2, r2) in intervals)
    error = _mean(line) - 1
    if abs(error) <= _MEAN_TOLERANCE or room == 0:
        return line
    share = min(max(1 / 2 - error / room, 0), 1)  # of each interval's box that lies under the line
    bowed = line[:1]
    for (p1, r1), (p2, r2) in intervals:
        bowed += [(max(p1, p2 - share * (p2 - p1)), min(r2, r1 + share * (r2 - r1))), (p2, r2)]
    return bowed

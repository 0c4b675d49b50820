"""Turns an observation into a profile's cost: rounded, and with no more quantiles than needed."""

import itertools
import math
from collections.abc import Mapping

from swtpm_timing.measuring.fitting.observations import Observation
from swtpm_timing.profiles import Cost

# A quantile this near the line between its neighbours, as a share of the mean, is dropped.
_STRAIGHT = 0.005
# With fewer keys than this, the model of a prime search gives a better tail than the samples.
_LEAST_KEYS = 30
_TAIL_PERCENTS = (97, 98, 99.5, 99.8, 99.9, 99.95)


def rounded(time_ms: float, digits: int = 5) -> float:
    return float(f"{time_ms:.{digits}g}")


def command_figure(observation: Observation, basis: str) -> Cost:
    quantiles = observation.quantiles_ms if observation.has_spread else {}
    return _figure(observation, basis, _thinned(quantiles, _STRAIGHT * observation.mean_ms))


def key_cost(observation: Observation, basis: str) -> Cost:
    """Return the cost of an RSA key, from an observation that holds nothing else."""
    samples = observation.samples or 0
    if not observation.has_spread or samples < _LEAST_KEYS:
        return Cost(rounded(observation.mean_ms), basis, observation.source, prime_search=True)
    return _figure(observation, basis, _with_tail(observation.quantiles_ms, samples))


def _figure(observation: Observation, basis: str, quantiles: Mapping[float, float]) -> Cost:
    time_ms = rounded(observation.mean_ms)
    points = {percent: rounded(ms, 4) for percent, ms in sorted(quantiles.items())}
    if not points or not time_ms or points[0] == points[100]:
        return Cost(time_ms, basis, observation.source)
    points |= {0: min(points[0], time_ms), 100: max(points[100], time_ms)}
    return Cost(time_ms, basis, observation.source, quantiles_ms=points)


def _thinned(quantiles: Mapping[float, float], tolerance_ms: float) -> dict[float, float]:
    """Drop the points that a straight line passes anyway (Douglas and Peucker, 1973)."""
    if len(quantiles) <= 2:
        return dict(quantiles)
    (start, low), *inner, (end, high) = points = sorted(quantiles.items())
    offsets = [abs(ms - low - (high - low) * (p - start) / (end - start)) for p, ms in inner]
    if max(offsets) <= tolerance_ms:
        return {start: low, end: high}
    split = offsets.index(max(offsets)) + 1
    halves = dict(points[: split + 1]), dict(points[split:])
    return _thinned(halves[0], tolerance_ms) | _thinned(halves[1], tolerance_ms)


def _with_tail(quantiles: Mapping[float, float], samples: int) -> dict[float, float]:
    """Add points between the last quantiles, where the chance of a longer search falls
    exponentially. Straight lines there would make the longest searches 1.5 times too common.
    """

    def rarity(percent: float) -> float:
        return -math.log(max(1 - percent / 100, 1 / (2 * samples)))

    points = dict(quantiles)
    for (start, low), (end, high) in itertools.pairwise(sorted(quantiles.items())):
        for percent in _TAIL_PERCENTS:
            if start < percent < end and rarity(percent) < rarity(end):
                along = (rarity(percent) - rarity(start)) / (rarity(end) - rarity(start))
                points[percent] = low + along * (high - low)
    return points

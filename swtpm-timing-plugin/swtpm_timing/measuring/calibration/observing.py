"""Turns a test's samples into what the fitter takes."""

import statistics
from collections.abc import Sequence

import numpy as np

from swtpm_timing.measuring.fitting import Observation
from swtpm_timing.pricing import Work

_PERCENTS = (0, 1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99, 100)
_LEAST_SAMPLES = 5


def observation(
    work: Work, samples_ms: Sequence[float], source: str, basis: str = "measured"
) -> Observation:
    quantiles = {}
    if len(samples_ms) >= _LEAST_SAMPLES:
        # With Hazen's positions each sample has an equal share, so the line keeps their mean.
        times = np.percentile(samples_ms, _PERCENTS, method="hazen").tolist()
        quantiles = dict(zip(map(float, _PERCENTS), times, strict=True))
    mean_ms = statistics.fmean(samples_ms)
    return Observation(work, mean_ms, source, len(samples_ms), quantiles, basis)

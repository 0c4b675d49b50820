"""What the fitter is given: work, and how long it took."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from swtpm_timing.pricing import BASES, Work

_PERCENTS = (0, 1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99, 100)
_LEAST_SAMPLES = 5


@dataclass(frozen=True)
class Observation:
    """The time of one test.

    `quantiles_ms` maps percentiles to times, and counts only with 0, 100 and one between them.
    `basis` is "assumed" for a time borrowed from another chip. `beside` holds other commands
    whose time is part of `mean_ms`.
    """

    work: Work
    mean_ms: float
    source: str
    samples: int | None = None
    quantiles_ms: Mapping[float, float] = field(default_factory=dict)
    basis: str = "measured"
    beside: tuple[Work, ...] = ()

    @property
    def key(self) -> tuple[str, str]:
        return self.work.command, self.work.variant

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each op occurs in all that was timed."""
        return sum((Counter(work.counts) for work in (self.work, *self.beside)), Counter())

    @property
    def prime_search(self) -> str | None:
        """The op that makes an RSA key, if there is one: it alone decides the time."""
        return next((op for op in self.work.ops if op.startswith(_KEY_OPS)), None)

    @property
    def has_spread(self) -> bool:
        return self.quantiles_ms.keys() > {0, 100}

    def less(self, time_ms: float) -> "Observation":
        """Return what is left when a steady part of the time is taken away."""
        return replace(
            self,
            mean_ms=max(self.mean_ms - time_ms, 0.0),
            quantiles_ms={p: max(ms - time_ms, 0.0) for p, ms in self.quantiles_ms.items()},
        )


_KEY_OPS = ("rsa_keygen_", "rsa_derive_")


def combined(runs: Sequence[Observation]) -> Observation:
    """Return one observation for several runs of one test.

    Machines differ by their bus and driver, and one may be far off, so the median run counts.
    RSA keys differ by chance far more than by machine, so there every sample counts.
    """
    first = runs[0]
    if len(runs) == 1:
        return first
    spread = [run for run in runs if run.has_spread and run.mean_ms > 0]

    def middle(values: Sequence[float], among: Sequence[Observation]) -> float:
        if first.prime_search:
            return statistics.fmean(values, [run.samples or 1 for run in among])
        return statistics.median(values)

    mean_ms = middle([run.mean_ms for run in runs], runs)
    quantiles = {
        percent: mean_ms * middle([r.quantiles_ms[percent] / r.mean_ms for r in spread], spread)
        for percent in (spread[0].quantiles_ms if spread else ())
        if all(percent in run.quantiles_ms for run in spread)
    }
    if quantiles and first.prime_search:
        quantiles[0] = min(quantiles[0], *(run.quantiles_ms[0] for run in spread))
        quantiles[100] = max(quantiles[100], *(run.quantiles_ms[100] for run in spread))
    return replace(
        first,
        mean_ms=mean_ms,
        samples=sum(run.samples or 0 for run in runs) or None,
        quantiles_ms=quantiles,
        basis=max((run.basis for run in runs), key=BASES.index),
    )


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

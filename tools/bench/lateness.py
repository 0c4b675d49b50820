"""How long after its charged time a reply reaches a C client, beside stock's round trip."""

import numpy as np

from swtpm_timing.tpm import swtpm
from tools.bench import c_client
from tools.bench.common import get_random_takes
from tools.bench.result import Result

# Charged milliseconds, and how many commands of each.
_PLAN = {1.0: 500, 4.0: 500, 20.0: 200, 200.0: 10, 1000.0: 2}


def run() -> list[Result]:
    stock_ms, late_ms = [], []
    with swtpm.started("2.0") as stock, c_client.built() as client:
        for charged_ms, count in _PLAN.items():
            with swtpm.started("2.0", get_random_takes(charged_ms)) as timed:
                theirs, ours = client("idle", charged_ms, charged_ms, count, [stock, timed])
            stock_ms += theirs
            late_ms += [ms - charged_ms for ms in ours]

    def percentile(name: str, percent: int, more_ms: float) -> Result:
        ours, theirs = (float(np.percentile(times, percent)) for times in (late_ms, stock_ms))
        is_met = ours <= theirs + more_ms
        return Result(f"lateness, {name}", theirs, ours, "ms", f"<= stock + {more_ms}", is_met)

    early = sum(ms < 0 for ms in late_ms)
    return [
        Result("early replies", None, early, f"of {len(late_ms)}", "0", early == 0),
        percentile("median", 50, 0.03),
        percentile("99th percentile", 99, 0.1),
    ]

"""How long after its charged time a reply reaches the client."""

import numpy as np

from bench.common import GET_RANDOM, flat_profile
from bench.result import Result
from swtpm_timing.tpm import swtpm

# Charged milliseconds, and how many commands of each.
_PLAN = {1.0: 500, 4.0: 500, 20.0: 300, 200.0: 30, 1000.0: 5}


def run() -> list[Result]:
    stock_ms, late_ms = [], []
    with swtpm.started("2.0") as stock:
        for charged_ms, count in _PLAN.items():
            with swtpm.started("2.0", flat_profile(charged_ms)) as timed:
                for _ in range(count):
                    timed.connection.transmit(GET_RANDOM)
                    late_ms.append(timed.connection.last_ms - charged_ms)
                    stock.connection.transmit(GET_RANDOM)
                    stock_ms.append(stock.connection.last_ms)

    def percentile(name: str, percent: int, limit_ms: float) -> Result:
        ours, theirs = (float(np.percentile(times, percent)) for times in (late_ms, stock_ms))
        return Result(f"lateness, {name}", theirs, ours, "ms", f"<= {limit_ms}", ours <= limit_ms)

    early = sum(ms < 0 for ms in late_ms)
    return [
        Result("early replies", None, early, f"of {len(late_ms)}", "0", early == 0),
        percentile("median", 50, 0.2),
        percentile("99th percentile", 99, 1),
    ]

"""The whole of `reproduce wallet`, and how far its sample is from the clock."""

import time

from swtpm_timing.papers import wallet_tables
from tools.bench.result import Result


def run() -> list[Result]:
    start = time.monotonic()
    samples = wallet_tables.measure(1024, 0, lambda _: None).samples
    seconds = time.monotonic() - start
    over = max(100 * (sample.clock_s / sample.charged_s - 1) for sample in samples)
    return [
        Result("reproduce wallet", None, seconds, "s", "< 300", seconds < 300),
        Result("wallet sample, clock over charge", None, over, "%", "<= 5", over <= 5),
    ]

"""A thousand TPMs, with commands of 50 ms: twice a second each, and then without a pause."""

import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from swtpm_timing.profiles import Profile
from swtpm_timing.tpm import swtpm
from tools.bench import c_client
from tools.bench.common import get_random_takes
from tools.bench.result import Result

_TPMS = 1000
_COMMAND_MS, _PERIOD_MS = 50.0, 500.0
_ALWAYS_BUSY = (100, 250, 500, 1000)
_LIMIT_MS = 2


def run() -> list[Result]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with c_client.built() as client:

        def lateness_ms(tpms: list[swtpm.Swtpm], charge_ms: float) -> list[float]:
            client("crowd", 0, _PERIOD_MS, 1, tpms)  # brings the code into memory
            runs = [client("crowd", charge_ms, _PERIOD_MS, 16, tpms)]
            runs += [client("crowd", charge_ms, _COMMAND_MS, 60, tpms[:n]) for n in _ALWAYS_BUSY]
            return [float(np.percentile(times, 99)) - charge_ms for times in runs]

        with _started(None) as tpms:
            stock_ms = lateness_ms(tpms, 0.0)
        with _started(get_random_takes(_COMMAND_MS)) as tpms:
            timed_ms = lateness_ms(tpms, _COMMAND_MS)
    name = f"{_TPMS} TPMs twice a second, lateness p99"
    busy = zip(_ALWAYS_BUSY, stock_ms[1:], timed_ms[1:], strict=True)
    return [
        Result(name, stock_ms[0], timed_ms[0], "ms", f"< {_LIMIT_MS}", timed_ms[0] < _LIMIT_MS),
        *(Result(f"{n} always busy, lateness p99", a, b, "ms", "none", True) for n, a, b in busy),
    ]


@contextmanager
def _started(profile: Profile | None) -> Iterator[list[swtpm.Swtpm]]:
    with ExitStack() as stack:
        started = (swtpm.started("2.0", profile, in_memory=True) for _ in range(_TPMS))
        yield list(map(stack.enter_context, started))

"""Many TPMs at once, a long wait, and a million commands."""

import selectors
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench.common import GET_RANDOM, flat_profile
from bench.overhead import resident_mib
from bench.result import Result
from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm import swtpm

_TPMS = 100
_COMMAND_MS = 50.0
_CROWD_S = 15
_WAIT_MS = 5000.0
_COMMANDS = 1_000_000


def run() -> list[Result]:
    stock_ms = _crowd_lateness_ms(None)
    late_ms = _crowd_lateness_ms(flat_profile(_COMMAND_MS))
    share = _percent_of_a_core()
    stock_mib, grown_mib = _growth_mib(None), _growth_mib(profiles.find("infineon-slb9670"))
    return [
        Result(f"{_TPMS} busy TPMs, lateness p99", stock_ms, late_ms, "ms", "< 2", late_ms < 2),
        Result("CPU while waiting", None, share, "% of a core", "< 1", share < 1),
        Result("growth in a million commands", stock_mib, grown_mib, "MiB", "0", grown_mib <= 0),
    ]


def _crowd_lateness_ms(profile: Profile | None) -> float:
    """Keep each TPM busy from one client. A stock TPM gets as many commands, with pauses."""
    charged_s = _COMMAND_MS / 1000 if profile else 0
    with ExitStack() as stack:
        tpms = [stack.enter_context(swtpm.started("2.0", profile)) for _ in range(_TPMS)]
        selector = stack.enter_context(selectors.SelectSelector())  # it waits to the microsecond
        for number, tpm in enumerate(tpms):
            tpm.connection.transmit(GET_RANDOM)
            selector.register(tpm.connection.socket, selectors.EVENT_READ, number)
        start = time.perf_counter()
        due = {number: start + number * _COMMAND_MS / 1000 / _TPMS for number in range(_TPMS)}
        sent: dict[int, float] = {}
        late_ms = []
        while (now := time.perf_counter()) < start + _CROWD_S:
            for key, _ in selector.select(min(due.values(), default=now + 1) - now):
                tpms[key.data].connection.receive()
                late_ms.append((time.perf_counter() - sent[key.data] - charged_s) * 1000)
                due[key.data] = sent[key.data] + _COMMAND_MS / 1000
            for number in [number for number, when in due.items() if when <= time.perf_counter()]:
                del due[number]
                sent[number] = time.perf_counter()
                tpms[number].connection.socket.sendall(GET_RANDOM)
    return float(np.percentile(late_ms, 99))


def _percent_of_a_core() -> float:
    with swtpm.started("2.0", flat_profile(_WAIT_MS)) as tpm:
        tpm.connection.transmit(GET_RANDOM)  # it also waits for TPM2_Startup
        before_ns = _cpu_ns(tpm)
        tpm.connection.transmit(GET_RANDOM)
        return 100 * (_cpu_ns(tpm) - before_ns) / 1e6 / tpm.connection.last_ms


def _cpu_ns(tpm: swtpm.Swtpm) -> int:
    return int(Path(f"/proc/{tpm.process.pid}/schedstat").read_text().split()[0])


def _growth_mib(profile: Profile | None) -> float:
    with swtpm.started("2.0", profile, Options(mode="account")) as tpm:
        sizes_mib = []
        for count in (_COMMANDS // 100, _COMMANDS):
            for _ in range(count):
                tpm.connection.transmit(GET_RANDOM)
            sizes_mib.append(resident_mib(tpm))
    return sizes_mib[1] - sizes_mib[0]

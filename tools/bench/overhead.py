"""What the plugin costs when it charges nothing."""

import os
import re
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from tools.bench.common import GET_RANDOM, flat_profile
from tools.bench.result import Result

_FAULTS = [Fault("TPM2_Unseal", answer="retry"), Fault("*", stall_ms=1, nth=10**9)]
_ROUNDS = 100
_COMMANDS_A_ROUND = 300


def run() -> list[Result]:
    with ExitStack() as stack:
        # On one core a round trip is all work and no waking up, which hides nothing of ours.
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        with_persona = replace(flat_profile(0), persona=profiles.find("infineon-slb9670").persona)
        tpms = [
            stack.enter_context(swtpm.started("2.0")),
            stack.enter_context(swtpm.started("2.0", flat_profile(0), trace=False)),
            stack.enter_context(swtpm.started("2.0", flat_profile(0))),
            stack.enter_context(
                swtpm.started("2.0", with_persona, trace=False, persona=True, faults=_FAULTS)
            ),
        ]
        stock_us, timed_us, traced_us, persona_us = _round_trips_us(tpms)
        largest = max(map(profiles.find, profiles.names()), key=lambda one: len(one.commands))
        loaded = swtpm.started(largest.tpm_version or "2.0", largest, Options(mode="account"))
        with loaded as timed, swtpm.started(largest.tpm_version or "2.0") as stock:
            _round_trips_us([stock, timed], rounds=3)
            stock_mib, timed_mib = resident_mib(stock), resident_mib(timed)
    return [
        Result("round trip", stock_us, timed_us, "us", "<= 1.15 x", timed_us <= 1.15 * stock_us),
        Result(
            "round trip, traced", stock_us, traced_us, "us", "<= 1.2 x", traced_us <= 1.2 * stock_us
        ),
        Result(
            "round trip, persona and faults",
            stock_us,
            persona_us,
            "us",
            "<= 1.15 x",
            persona_us <= 1.15 * stock_us,
        ),
        Result("resident memory", stock_mib, timed_mib, "MiB", "<= +1", timed_mib <= stock_mib + 1),
    ]


def resident_mib(tpm: swtpm.Swtpm) -> float:
    rollup = Path(f"/proc/{tpm.process.pid}/smaps_rollup").read_text()
    return int(re.findall(r"Rss:\s*(\d+) kB", rollup)[0]) / 1024


def _round_trips_us(tpms: list[swtpm.Swtpm], rounds: int = _ROUNDS) -> list[float]:
    """Take turns, so that whatever else the machine does falls on all alike."""
    samples: list[list[float]] = [[] for _ in tpms]
    for _ in range(rounds):
        for tpm, times in zip(tpms, samples, strict=True):
            for _ in range(_COMMANDS_A_ROUND):
                tpm.connection.transmit(GET_RANDOM)
                times.append(tpm.connection.last_ms * 1000)
    return [statistics.median(times) for times in samples]

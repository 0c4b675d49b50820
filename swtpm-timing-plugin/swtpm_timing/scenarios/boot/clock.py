"""Lines a guest's monotonic clock up with the host's, by which a trace is kept."""

import os
import select
import time
from dataclasses import dataclass

from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import Guest

_ROUNDS = 60
_TICK_S = 0.01  # /proc/uptime is cut to this
_TELL_THE_TIME = "while read -r _ && read -r up _ </proc/uptime; do echo $up; done"


@dataclass(frozen=True)
class Reading:
    """At the host's `time`, the guest's clock said that it began from `earliest` to `latest`."""

    time: float
    earliest: float
    latest: float


@dataclass(frozen=True)
class Clock:
    """`zero` is the host's time at which the guest's clock began."""

    zero: float
    error_s: float

    @classmethod
    def of(cls, first: Reading, second: Reading) -> "Clock":
        """The error allows for the most drift that both readings permit, back to the beginning."""
        zero = (first.earliest + first.latest) / 2
        spread_s = max(second.latest - first.earliest, first.latest - second.earliest)
        drift = spread_s / (second.time - first.time)
        return cls(zero, abs(first.latest - first.earliest) / 2 + drift * (first.time - zero))


def read(guest: Guest) -> Reading:
    """Each answer was given between the question and its arrival, which bounds the offset."""
    earliest, latest = [], []
    with guest.spawn(_TELL_THE_TIME) as process:
        assert process.stdin and process.stdout
        for _ in range(_ROUNDS):
            asked = time.time()
            try:
                os.write(process.stdin.fileno(), b"\n")
                is_there = select.select([process.stdout], [], [], guest.timeout_s)[0]
                answer = os.read(process.stdout.fileno(), 16) if is_there else b""
                uptime_s = int(answer.replace(b".", b"")) * _TICK_S
            except (OSError, ValueError):
                raise Error("the guest did not tell its time from /proc/uptime") from None
            earliest.append(asked - uptime_s - _TICK_S)
            latest.append(time.time() - uptime_s)
    return Reading(time.time(), max(earliest), min(latest))

"""Takes a resource manager's own commands out of the times.

Behind /dev/tpmrm0, every key and session is loaded before each command and saved
after it. That can take longer than the command, and a guest's kernel will do it all again, so it
must not be in the profile. A trivial command, sent just before and after, shows how long it takes.
"""

import statistics

from swtpm_timing.tpm.connection import Connection, Relay, code_of
from swtpm_timing.tpm.tpm2 import MAKES_HANDLE, Code, Tpm2

_PROBES = 15
_LEAST_MS = 0.3
_LEAST_RATIO = 2  # one key takes three more commands, none of them trivial

CHANGES_HANDLES = MAKES_HANDLE | {Code.SequenceComplete, Code.FlushContext}
"""For these the correction is an estimate: it takes a load to be as long as a save."""


def _probe_ms(connection: Connection) -> float:
    Tpm2(connection).properties(0x100, 1)
    return connection.last_ms


def _usual_ms(connection: Connection) -> float:
    return statistics.median(_probe_ms(connection) for _ in range(_PROBES))


class Unswapped(Relay):
    """Make it while nothing is loaded, and call `detect` once something is."""

    def __init__(self, inner: Connection) -> None:
        super().__init__(inner)
        self.swaps = False
        self.timed_code = 0
        self._bare_ms = _usual_ms(inner)

    def detect(self) -> None:
        least_ms = max(_LEAST_RATIO * self._bare_ms, self._bare_ms + _LEAST_MS)
        self.swaps = all(_probe_ms(self.inner) > least_ms for _ in range(_PROBES))

    def _exchange(self, request: bytes) -> bytes:
        if not self.swaps or code_of(request) != self.timed_code:
            return super()._exchange(request)
        before_ms = _probe_ms(self.inner)
        response = super()._exchange(request)
        swapping_ms = (before_ms + _probe_ms(self.inner)) / 2 - self._bare_ms
        self.last_ms = max(self.last_ms - swapping_ms, self._bare_ms / 2)
        return response

"""The host's side of three published designs, and swtpms for their parties.

Their TPM commands are in the `extensions` folder.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import Connection, Relay
from swtpm_timing.tpm.tpm12 import Tpm12

ACCOUNT = Options(mode="account", variance="mean")


@contextmanager
def owned_state() -> Iterator[Path]:
    """Yield the state of a TPM 1.2 that has an owner. The designs' own keys are not in it yet."""
    with swtpm.started("1.2") as stock:
        Tpm12.owned(stock.connection)
        yield stock.state


def untimed(
    tpm_version: str, extensions: Sequence[str], state: Path | None = None
) -> AbstractContextManager[swtpm.Swtpm]:
    instant = profiles.find("instant")
    return swtpm.started(
        tpm_version, instant, ACCOUNT, extensions=extensions, state=state, in_memory=True
    )


@dataclass
class Step:
    """`commands` picks its records out of the trace. `tpm_ms` went on waiting for them."""

    commands: slice
    elapsed_ms: float = 0.0
    tpm_ms: float = 0.0


class Stepper(Relay):
    """The one client of a swtpm that has run nothing but its TPM_Startup."""

    def __init__(self, inner: Connection) -> None:
        super().__init__(inner)
        self._count = 1
        self._tpm_ms = 0.0

    def _exchange(self, request: bytes) -> bytes:
        response = super()._exchange(request)
        self._count += 1
        self._tpm_ms += self.last_ms
        return response

    @contextmanager
    def step(self) -> Iterator[Step]:
        step, tpm_ms, start = Step(slice(self._count, None)), self._tpm_ms, time.perf_counter()
        yield step
        step.elapsed_ms = (time.perf_counter() - start) * 1000
        step.tpm_ms = self._tpm_ms - tpm_ms
        step.commands = slice(step.commands.start, self._count)

"""Times round trips from C, where Python's own time would hide ours."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing.tpm.swtpm import Swtpm

Client = Callable[[str, float, float, int, Sequence[Swtpm]], list[list[float]]]
"""Takes the arguments of client.c, and returns each TPM's round trips in milliseconds."""

_HERE = Path(__file__).parent


@contextmanager
def built() -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "client")
        flags = ["-O2", "-D_GNU_SOURCE", f"-I{_HERE.parents[1]}/swtpm-timing-plugin/preload"]
        processes.output(["cc", *flags, _HERE / "client.c", "-o", program])

        def run(
            mode: str, charge_ms: float, period_ms: float, rounds: int, tpms: Sequence[Swtpm]
        ) -> list[list[float]]:
            for tpm in tpms:
                tpm.connection.close()
            figures = map(str, (charge_ms, period_ms, rounds))
            said = processes.output([program, mode, *figures, *(tpm.data_socket for tpm in tpms)])
            times: list[list[float]] = [[] for _ in tpms]
            for number, ms in map(str.split, said.splitlines()):
                times[int(number)].append(float(ms))
            return times

        yield run

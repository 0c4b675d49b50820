"""Gunupudi and Tate's tables II and III: eight commands on four TPM 1.2 chips."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from swtpm_timing import profiles
from swtpm_timing._support import measurements
from swtpm_timing.measuring import paper_commands
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12

# Table I is rounded (0.7 ms), and libtpms hashes two blocks more than the paper's formulas for two
# of the commands (1.2 ms on the slowest hash engine).
MODEL_TOLERANCE_MS = 2.5
REAL_TOLERANCE_MS = 1.0
REAL_TOLERANCE_SHARE = 0.01


@dataclass(frozen=True)
class Cell:
    """One command on one chip: the paper's three times, and ours under the chip's two profiles."""

    chip: str
    command: str
    real_ms: float
    model_ms: float
    simulator_ms: float
    paper_profile_ms: float
    full_profile_ms: float

    @property
    def model_error_ms(self) -> float:
        return self.paper_profile_ms - self.model_ms

    @property
    def real_error_ms(self) -> float:
        return self.full_profile_ms - self.real_ms

    @property
    def holds(self) -> bool:
        real_tolerance_ms = max(REAL_TOLERANCE_MS, REAL_TOLERANCE_SHARE * self.real_ms)
        return (
            abs(self.model_error_ms) <= MODEL_TOLERANCE_MS
            and abs(self.real_error_ms) <= real_tolerance_ms
        )


def measure(mode: str = "delay", repeats: int = 5) -> list[Cell]:
    """Return median times at the client or, in account mode, the charged times."""
    chips = measurements.figures("gunupudi-tate-2010")
    names = [f"{chip}-1.2{suffix}" for chip in chips for suffix in ("-paper", "")]
    # The pool is left last, so that an interrupt ends the TPMs that its threads are waiting for.
    with ThreadPoolExecutor(len(names)) as pool, ExitStack() as stack:
        stock = stack.enter_context(swtpm.started("1.2"))
        material = paper_commands.Material.create(Tpm12.owned(stock.connection))
        timed = [
            stack.enter_context(
                swtpm.started("1.2", profiles.find(name), Options(mode=mode), state=stock.state)
            )
            for name in names
        ]
        results = pool.map(lambda one: _time_commands(one, material, repeats), timed)
        times = dict(zip(names, results, strict=True))
    return [
        Cell(
            chip,
            command,
            **figures,
            paper_profile_ms=times[f"{chip}-1.2-paper"][command],
            full_profile_ms=times[f"{chip}-1.2"][command],
        )
        for chip, commands in chips.items()
        for command, figures in commands.items()
    ]


def _time_commands(
    timed: swtpm.Swtpm, material: paper_commands.Material, repeats: int
) -> dict[str, float]:
    tpm = Tpm12(timed.connection)
    keys = tpm.load_key(material.signing), tpm.load_key(material.binding)
    commands = paper_commands.commands(tpm, material, *keys)
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, send in commands.items():
            send()
            samples[name].append(timed.connection.last_ms)
    if timed.trace.options.mode == "account":
        return {r.command: r.charged_ms for r in timed.trace if r.command in commands}
    return {name: statistics.median(times) for name, times in samples.items()}

"""Table 1 of Aaraj et al.: time and energy of a software TPM, with RSA and with ECC."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from swtpm_timing import profiles
from swtpm_timing._support import measurements
from swtpm_timing.measuring.fitting import zaurus
from swtpm_timing.measuring.zaurus_commands import USUAL_BITS, Workload
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler


@dataclass(frozen=True)
class Cell:
    """A row of the table for one kind of key. None is unreadable there, or not modelled here."""

    command: str
    rsa_bits: int | None
    data_bytes: int | None
    profile: str
    paper_ms: float | None
    our_ms: float | None
    paper_mj: float | None
    our_mj: float | None


@dataclass(frozen=True)
class Ratio:
    """How many times less ECC takes than RSA, on average."""

    quantity: str
    paper: float
    ours: float
    ours_with_init: float


def cells() -> list[Cell]:
    workload = Workload()
    found = []
    for kind in zaurus.KINDS:
        profile = profiles.find(f"zaurus-{kind}")
        pricer = compiler.pricer(profile, Options(variance="mean"))
        for row in zaurus.rows(kind):
            paper_ms, paper_mj, *_ = (*row.figures, None, None)
            our_ms = our_mj = None
            if zaurus.is_modelled(row, kind):
                charge = pricer.charge(workload.work(row.command, row.bits, row.data_bytes))
                our_ms, our_mj = charge.time_ms, charge.energy_mj
            place = row.command, row.printed_bits, row.printed_bytes, profile.name
            found.append(Cell(*place, paper_ms, our_ms, paper_mj, our_mj))
    return found


def ratios(table_1: Sequence[Cell]) -> list[Ratio]:
    """Average over the rows with no key or the largest, which is what gives the paper's figures.

    They include tpm_init_data, which is no command; `ours_with_init` borrows the paper's row.
    """
    rsa, ecc = (
        [c for c in table_1 if c.profile == f"zaurus-{kind}" and c.rsa_bits in (None, USUAL_BITS)]
        for kind in zaurus.KINDS
    )
    published = measurements.figures("aaraj-zaurus")
    found = []
    for quantity, unit in (("time", "ms"), ("energy", "mj")):
        ours: list[float] = []
        borrowed: list[float] = []
        for pair in zip(rsa, ecc, strict=True):
            whose = "paper" if pair[0].our_ms is None else "our"
            slow, quick = (getattr(cell, f"{whose}_{unit}") for cell in pair)
            (ours if whose == "our" else borrowed).append(slow / quick)
        means = statistics.mean(ours), statistics.mean(ours + borrowed)
        found.append(Ratio(quantity, published[f"mean_{quantity}_ratio"], *means))
    return found

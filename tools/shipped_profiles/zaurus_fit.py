"""Makes `zaurus-rsa` and `zaurus-ecc` from table 1 of Aaraj et al.

The paper's macromodels (its table 2) are refitted here: for each key size, a straight line in the
size of the data, through the measurement at 20 bytes.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from swtpm_timing.papers.energy_tables import (
    KINDS,
    USUAL_BITS,
    USUAL_DATA_BYTES,
    Row,
    Workload,
    is_modelled,
    rows,
)
from swtpm_timing.profiles import CommandTime, Cost, Profile, toml_writer

Pair = NDArray[np.float64]
"""Milliseconds and millijoules."""

_PAPER = (
    'Aaraj, Raghunathan, Ravi and Jha, "Energy and Execution Time Analysis of a Software-based'
    ' Trusted Platform Module", table 1'
)
_DESCRIPTIONS = {
    "rsa": "A software TPM 1.2 on a 400 MHz Sharp Zaurus SL-5600, with its energy",
    "ecc": "The same with ECC: each RSA key is priced as the ECC key of the same strength, 2048"
    " bits as 224 and 1024 as 160. The guest still gets RSA keys",
}
# The command whose time is nearly all one op, for each op.
_SHOWN_BY = {"rsa_sign": "TPM_Sign", "rsa_decrypt": "TPM_UnBind", "rsa_encrypt": "TPM_Seal"}
# What TrouSerS sends in place of the paper's commands.
_SUCCESSORS = {"TPM_LoadKey": "TPM_LoadKey2", "TPM_Quote": "TPM_Quote2"}


def files() -> dict[str, str]:
    """Return the name and the text of each profile's file."""
    workload = Workload()
    comment = "Made by `./run profiles regenerate`; measurements/README.md has the method."
    fitted = (_profile(kind, workload) for kind in KINDS)
    return {f"{profile.name}.toml": toml_writer.dumps(profile, comment) for profile in fitted}


def _profile(kind: str, workload: Workload) -> Profile:
    table = [row for row in rows(kind) if is_modelled(row, kind)]
    usual = {
        (row.command, row.bits): np.array(row.figures, dtype=float)
        for row in table
        if row.data_bytes == USUAL_DATA_BYTES
    }
    times = []
    for (command, bits), pair in usual.items():
        slope = _slope([row for row in table if (row.command, row.bits) == (command, bits)], pair)
        time = CommandTime(workload.work(command, bits), _cost(pair, "measured", _PAPER), *slope)
        times.append(time)
        if successor := _SUCCESSORS.get(command):
            cost = _cost(pair, "derived", f"as long as {command}, which it replaces")
            times.append(CommandTime(workload.work(successor, bits), cost))
    return Profile(
        f"zaurus-{kind}",
        _costs(usual, workload, kind),
        {time.key: time for time in times},
        what_if=True,
        tpm_version="1.2",
        vendor="Sharp",
        model="Zaurus SL-5600",
        description=_DESCRIPTIONS[kind],
    )


def _cost(pair: Pair, basis: str, source: str) -> Cost:
    time_ms, energy_mj = (round(float(value), 6) for value in pair)
    return Cost(time_ms, basis, source, energy_mj)


def _slope(same_key: list[Row], usual: Pair) -> tuple[float, float]:
    """Fit what a further byte costs. Where the energy is unreadable, keep the power."""

    def fit(column: int) -> float:
        known = [row for row in same_key if len(row.figures) > column]
        extra = np.array([row.data_bytes - USUAL_DATA_BYTES for row in known])
        more = np.array([row.figures[column] for row in known]) - usual[column]
        return float(extra @ more / (extra @ extra)) if extra.any() else 0.0

    return round(fit(0), 6), round(fit(1) or fit(0) * float(usual[1] / usual[0]), 6)


def _costs(usual: dict[tuple[str, int], Pair], workload: Workload, kind: str) -> dict[str, Cost]:
    """Split the table into the costs that price the commands which it does not have."""
    overhead = usual["TPM_GetCapability", USUAL_BITS]
    osap_blocks = workload.work("TPM_OSAP").ops["sha1_block"]
    block = (usual["TPM_OSAP", USUAL_BITS] - usual["TPM_OIAP", USUAL_BITS]) / osap_blocks
    pairs = {"command": overhead, "in_byte": 0 * block, "out_byte": 0 * block, "sha1_block": block}
    for family, shown_by in (_SHOWN_BY | {"rsa_keygen": "TPM_CreateWrapKey"}).items():
        for (command, bits), pair in usual.items():
            if command == shown_by:
                counts = workload.work(command, bits).counts
                rest = sum(count * pairs[op] for op, count in counts.items() if op in pairs)
                pairs[f"{family}_{bits}"] = pair - rest
    costs = {op: _cost(pair, "derived", _PAPER) for op, pair in pairs.items()}
    for op, cost in list(costs.items()):
        if kind == "rsa" and op.startswith("rsa_keygen"):
            costs[op] = replace(cost, prime_search=True)
        if kind == "ecc" and op.endswith("_1024"):
            costs[op.replace("1024", "512")] = cost.scaled(1, "assumed", "the smallest ECC key")
    return costs

"""What applications commonly ask of a TPM, and what each takes on a chip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import Profile

_MARKERS = {"measured": "o", "derived": "s", "assumed": "x"}


def _tpm12(command: str, in_bytes: int, out_bytes: int, blocks: int = 0, rsa: str = "") -> Work:
    ops = {f"rsa_{op}_2048": 1 for op in rsa.split()} | ({"sha1_block": blocks} if blocks else {})
    return Work(f"TPM_{command}", in_bytes, out_bytes, ops, "rsa2048" if rsa else "")


def _tpm2(command: str, parameters: str = "") -> Test:
    return Test(f"TPM2_{command}", parameters)


# Each operation on TPM 1.2, where it has it, and on TPM 2.0.
OPERATIONS: dict[str, tuple[Work | None, Test]] = {
    "32 random bytes": (_tpm12("GetRandom", 14, 46), _tpm2("GetRandom", "bytes=32")),
    "extend a PCR": (_tpm12("Extend", 34, 30, 1), _tpm2("PCR_Extend", "hash=SHA256")),
    "start a session": (_tpm12("OIAP", 10, 34), _tpm2("StartAuthSession")),
    "seal": (_tpm12("Seal", 98, 319, 35, "encrypt"), _tpm2("Create", "key=HMAC-SHA256")),
    "unseal": (_tpm12("Unseal", 372, 107, 44, "decrypt"), _tpm2("Unseal", "bytes=32")),
    "load an RSA key": (_tpm12("LoadKey2", 618, 55, 42, "decrypt"), _tpm2("Load", "key=RSA-2048")),
    "sign, RSA-2048": (
        _tpm12("Sign", 83, 311, 16, "sign"),
        _tpm2("Sign", "key=RSA-2048;scheme=RSASSA;bytes=32"),
    ),
    "sign, P-256": (None, _tpm2("Sign", "key=ECC-NIST_P256;scheme=ECDSA;bytes=32")),
    "quote, RSA-2048": (
        _tpm12("Quote", 84, 800, 32, "sign"),
        _tpm2("Quote", "key=RSA-2048;scheme=RSASSA;pcrs=8"),
    ),
    "decrypt, RSA-2048": (
        _tpm12("UnBind", 319, 66, 33, "decrypt"),
        _tpm2("RSA_Decrypt", "key=RSA-2048;scheme=OAEP;bytes=64"),
    ),
    "create, RSA-2048": (
        _tpm12("CreateWrapKey", 146, 610, 47, "encrypt keygen"),
        _tpm2("Create", "key=RSA-2048"),
    ),
    "create, P-256": (None, _tpm2("Create", "key=ECC-NIST_P256")),
    "primary, RSA-2048": (None, _tpm2("CreatePrimary", "key=RSA-2048")),
    "primary, P-256": (None, _tpm2("CreatePrimary", "key=ECC-NIST_P256")),
    "write 32 bytes of NV": (None, _tpm2("NV_Write", "bytes=32")),
}


@dataclass(frozen=True)
class OperationTime:
    operation: str
    command: str
    mean_ms: float
    worst_ms: float
    energy_mj: float | None
    basis: str


def times(profile: Profile) -> list[OperationTime]:
    """Price each operation that the chip's version has, with any pool of primes empty.

    A profile for either version is taken as a TPM 1.2, for which such files were written.
    """
    tpm2_work = workloads.shipped_work()
    mean, worst = (compiler.pricer(profile, Options(variance=name)) for name in ("mean", "worst"))
    pooled_keys = max(cost.pool_primes for cost in profile.costs.values())
    found = []
    for operation, (tpm12, tpm2) in OPERATIONS.items():
        if work := tpm2_work[tpm2] if profile.tpm_version == "2.0" else tpm12:
            for _ in range(pooled_keys + 1):
                charge, worst_ms = mean.charge(work), worst.charge(work).time_ms
            energy_mj = charge.energy_mj if profile.has_energy else None
            found.append(
                OperationTime(
                    operation, work.command, charge.time_ms, worst_ms, energy_mj, charge.basis
                )
            )
    return found


def draw(chips: Mapping[str, Sequence[OperationTime]], path: Path) -> None:
    """Write a dot plot, in the format that the file's suffix names."""
    # Slow to import, and not installed with the Debian package alone.
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import StrMethodFormatter

    present = {time.operation for times in chips.values() for time in times}
    rows = [operation for operation in OPERATIONS if operation in present]
    figure = Figure(figsize=(10, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    keys = []
    for number, (name, times) in enumerate(chips.items()):
        colour = colormaps["tab10" if len(chips) <= 10 else "tab20"](number % 20)
        offset = 0.7 * ((number + 0.5) / len(chips) - 0.5)
        for time in times:
            row = rows.index(time.operation) + offset
            axes.plot(time.mean_ms, row, _MARKERS[time.basis], color=colour)
        keys.append(Line2D([], [], color=colour, linewidth=6, label=name.replace("$", r"\$")))
    for basis, marker in _MARKERS.items():
        keys.append(Line2D([], [], color="grey", linestyle="", marker=marker, label=basis))
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set(xscale="log", xlabel="mean time, ms", ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), rows)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.grid(axis="x", color="0.85")
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path}: a plot's name must end in .png, .svg or .pdf")
    figure.savefig(path, dpi=120)

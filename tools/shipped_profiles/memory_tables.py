"""Writes what Valgrind measured of the signature schemes into the ML-DSA profiles' [memory]."""

from pathlib import Path

import msgspec

from swtpm_timing._support import outfile
from swtpm_timing.extension.keys import PRIVATE_SIZE, PUBLIC_SIZE, SIGNATURE_SIZE
from swtpm_timing.papers.post_quantum_tables import RECORDED, Measured

PROFILES = {"plain": "mldsa-fast", "on-demand": "mldsa-on-demand", "smallest": "mldsa-low-memory"}

_OPS = {"mldsa": "mldsa_{}_44", "p256": "ecc_{}_p256", "ed25519": "ecc_{}_ed25519"}
# The sizes of the public key, the private key and the signature.
_SIZES = {
    "mldsa": (PUBLIC_SIZE, PRIVATE_SIZE, SIGNATURE_SIZE),
    "p256": (65, 32, 64),
    "ed25519": (32, 32, 64),
}


def write(measured: Measured, folder: Path) -> None:
    """Record the figures, and replace the last table of each profile, which is [memory]."""
    with outfile.replacing(folder / "measurements" / RECORDED.name) as file:
        rows = ",\n".join(f"  {msgspec.json.encode(one).decode()}" for one in measured.figures)
        file.write(f'{{"machine": "{measured.machine}", "figures": [\n{rows}\n]}}\n')
    for variant, name in PROFILES.items():
        path = folder / f"{name}.toml"
        head = path.read_text("utf-8").partition("[memory]\n")[0]
        with outfile.replacing(path) as file:
            file.write(f"{head}[memory]\n{memory_table(measured, variant)}")


def memory_table(measured: Measured, variant: str) -> str:
    """An op also needs room for the key that it uses, and for what it gives back or checks."""
    lines = []
    for one in measured.figures:
        if one.scheme in _OPS and one.variant in (None, variant):
            public, private, signature = _SIZES[one.scheme]
            beside = {"create": public + private, "sign": private + signature}
            size = one.peak_bytes + beside.get(one.operation, public + signature)
            op = _OPS[one.scheme].format(one.operation.replace("create", "keygen"))
            lines.append(f'{op} = {{ size_bytes = {size}, basis = "measured", source = "massif" }}')
    return "".join(f"{line}\n" for line in lines)

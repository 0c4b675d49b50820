"""Measures the memory and time of the signature schemes, and writes the profiles' [memory]."""

import platform
import re
import shutil
import tempfile
from pathlib import Path

import msgspec

from swtpm_timing._support import outfile, paths, processes
from swtpm_timing.errors import Error
from swtpm_timing.extension.mldsa import PRIVATE_SIZE, PUBLIC_SIZE, SIGNATURE_SIZE

RECORDED = Path("measurements/mldsa-memory.json")
PROFILES = {"plain": "mldsa-fast", "on-demand": "mldsa-on-demand", "smallest": "mldsa-low-memory"}

_MASSIF = ("--tool=massif", "--stacks=yes", "--peak-inaccuracy=0", "--depth=1", "--quiet")
_OPS = {"mldsa": "mldsa_{}_44", "p256": "ecc_{}_p256", "ed25519": "ecc_{}_ed25519"}
# The sizes of the public key, the private key and the signature.
_SIZES = {
    "mldsa": (PUBLIC_SIZE, PRIVATE_SIZE, SIGNATURE_SIZE),
    "p256": (65, 32, 64),
    "ed25519": (32, 32, 64),
}


class Measurement(msgspec.Struct, frozen=True):
    """The peak of stack and heap in one operation, without its keys, message and signature."""

    scheme: str  # p256, ed25519, mldsa or hybrid
    variant: str | None  # of ML-DSA
    operation: str
    peak_bytes: int
    host_us: float


class Measured(msgspec.Struct, frozen=True):
    machine: str
    figures: list[Measurement]

    def of(self, scheme: str, variant: str | None, operation: str) -> Measurement:
        wanted = scheme, variant, operation
        return next(f for f in self.figures if (f.scheme, f.variant, f.operation) == wanted)


def can_measure() -> bool:
    return bool(shutil.which("valgrind"))


def recorded() -> Measured:
    return msgspec.json.decode((paths.DATA / RECORDED).read_bytes(), type=Measured)


def measure() -> Measured:
    if not can_measure():
        raise Error("memory is measured by Valgrind: install the package valgrind")
    with tempfile.TemporaryDirectory() as folder:
        pids = _run("memory", "valgrind", *_MASSIF, f"--massif-out-file={folder}/%p")
        peaks = {
            key: [_peak_bytes(Path(folder, pid)) for pid in pair.split(",")]
            for key, pair in pids.items()
        }
    variants = {path.name: variant for variant, path in paths.MLDSA_LIBRARIES.items()}
    figures = []
    for (scheme, library, operation), host_us in _run("time").items():
        with_it, without = peaks[scheme, library, operation]
        variant = variants.get(library)
        figures.append(Measurement(scheme, variant, operation, with_it - without, float(host_us)))
    valgrind = processes.output(["valgrind", "--version"]).strip()
    return Measured(f"{platform.machine()}, {valgrind}", figures)


def write(measured: Measured, clone: Path) -> None:
    """Record the figures, and replace the last table of each profile, which is [memory]."""
    with outfile.replacing(clone / RECORDED) as file:
        rows = ",\n".join(f"  {msgspec.json.encode(one).decode()}" for one in measured.figures)
        file.write(f'{{"machine": "{measured.machine}", "figures": [\n{rows}\n]}}\n')
    for variant, name in PROFILES.items():
        path = clone / "profiles" / f"{name}.toml"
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


def _run(what: str, *before: str) -> dict[tuple[str, str, str], str]:
    command: list[str | Path] = [
        *before,
        paths.MEASURE_MLDSA,
        what,
        *paths.MLDSA_LIBRARIES.values(),
    ]
    rows = map(str.split, processes.output(command).splitlines())
    return {(scheme, library, op): figure for scheme, library, op, figure in rows}


def _peak_bytes(output: Path) -> int:
    """The heap's own overhead is left out, as it depends on the allocator."""
    snapshots = re.findall(r"mem_heap_B=(\d+)\n.*\nmem_stacks_B=(\d+)", output.read_text())
    return max(int(heap) + int(stack) for heap, stack in snapshots)

"""What the host has installed: the stock swtpm, and the packages of apt-packages.txt."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from swtpm_timing._support import paths
from swtpm_timing.errors import Error

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

SWTPMS_PROFILE = Path("/etc/apparmor.d/usr.bin.swtpm")

_MAX_WRAPPER_BYTES = 1 << 20


TPM = ("tpm",)
VMS = (*TPM, "vms")
HOST = (*VMS, "host")
LAB = (*VMS, "lab")
GUESTS = (*LAB, "guests")
UEFI = (*GUESTS, "uefi")
SEED = (*GUESTS, "seed")  # for cloud-init

_IMPORT = "import:"
_DEBIANS_MODULES = "/usr/lib/python3/dist-packages"


def swtpm() -> str:
    """Return the program that the wrapper runs."""
    swtpm = shutil.which("swtpm", path=SYSTEM_PATH)
    if swtpm is None:
        raise Error("swtpm is not installed: install the packages swtpm and swtpm-tools")
    return swtpm


def past_wrapper(program: str) -> str:
    """Return the stock swtpm if `program` is the wrapper, into which no plugin can load."""
    found = shutil.which(program)
    is_wrapper = found and os.access(found, os.R_OK) and is_ours(Path(found))
    return swtpm() if is_wrapper else program


def place_swtpm(program: str, path: Path) -> str:
    """Make `path` the user's own name for a stock swtpm, into which the plugin can load.

    AppArmor attaches swtpm's profile to its usual path, and that profile lets it map no library of
    the user's. Only root can add a rule, so an ordinary user runs a copy, with their own rights.
    """
    path.unlink(missing_ok=True)
    if os.geteuid() and SWTPMS_PROFILE.exists():
        return shutil.copy(shutil.which(program) or program, str(path))
    path.symlink_to(shutil.which(program) or program)
    return program


def is_ours(program: Path) -> bool:
    """Return whether a program is our hook, wrapper or shim, of any release."""
    with program.open("rb") as file:
        return b"\n# Installed by swtpm-timing" in file.read(_MAX_WRAPPER_BYTES)


def system_tool(name: str) -> str:
    """Return an administrator's program, which an ordinary user's PATH may lack."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), SYSTEM_PATH]))
    if found is None:
        raise Error(f"{name} is needed on this host, and is not installed")
    return found


@dataclass(frozen=True)
class Package:
    """A Debian package, what it is for, and the signs by which to know that it is installed."""

    name: str
    purpose: str
    proofs: Sequence[str]

    @property
    def module(self) -> str | None:
        """The Python module that it brings, if that is all it is needed for."""
        modules = (proof for proof in self.proofs if proof.startswith(_IMPORT))
        return next((module.removeprefix(_IMPORT) for module in modules), None)

    @property
    def is_installed(self) -> bool:
        if self.module:
            return find_spec(self.module) is not None
        return any(map(_exists, self.proofs))


def packages() -> list[Package]:
    lines = (paths.DATA / "apt-packages.txt").read_text("utf-8").splitlines()
    rows = (line.split() for line in lines if line and not line.startswith("#"))
    return [Package(name, purpose, proofs) for name, purpose, *proofs in rows]


def require(purposes: Sequence[str]) -> None:
    """Fail with one command that installs all that is missing for these purposes."""
    missing = [one for one in packages() if one.purpose in purposes and not one.is_installed]
    if missing:
        raise Error(_advice(missing))


def missing_modules() -> str | None:
    """Return the advice for all Python modules that are missing and that Debian has."""
    missing = [one for one in packages() if one.module and not one.is_installed]
    return _advice(missing) if missing else None


def explain(error: ImportError) -> str:
    """Return the cause and the fix of a failed import."""
    top = (error.name or "").partition(".")[0]
    known = any(one.module == top for one in packages())
    advice = missing_modules() if known else None
    return advice or f"{error}: {_reinstall()}"


def _advice(missing: Sequence[Package]) -> str:
    for_pip = [one for one in missing if one.module and _DEBIANS_MODULES not in sys.path]
    for_apt = sorted(one.name for one in missing if one not in for_pip)
    parts = []
    if for_pip:
        modules = ", ".join(str(one.module) for one in for_pip)
        parts.append(f"Python modules are missing ({modules}): {_reinstall()}")
    if for_apt:
        command = f"sudo apt install {' '.join(for_apt)}"
        parts.append(f"system packages are missing. On Debian, run:\n    {command}")
    return "\n".join(parts)


def _reinstall() -> str:
    return f"install swtpm-timing into {sys.prefix} again, with its dependencies"


def _exists(proof: str) -> bool:
    if proof.startswith("/"):
        return any(Path("/").glob(proof[1:]))
    return bool(shutil.which(proof, path=os.pathsep.join([*os.get_exec_path(), SYSTEM_PATH])))

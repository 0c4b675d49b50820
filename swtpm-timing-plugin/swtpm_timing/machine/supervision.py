"""Runs programs under exec/supervisor.c, which gives them our files and hides the host's TPM."""

import functools
import grp
import os
import re
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from swtpm_timing._support import lifetime, paths, processes
from swtpm_timing._support.messages import tail
from swtpm_timing._support.system import SYSTEM_PATH
from swtpm_timing.errors import Error

_PLATFORM = "sys/devices/platform/swtpm-timing"
_LOG = "sys/kernel/security/tpm0"
DEVICES = ("/dev/tpm0", "/dev/tpmrm0")
FILES = (*DEVICES, "/sys/class/tpm", "/sys/class/tpmrm", f"/{_PLATFORM}", f"/{_LOG}")

# tpm2-abrmd can serve on the system bus only with a policy file in one of these.
_BUS_POLICIES = ("/etc/dbus-1/system.d", "/usr/share/dbus-1/system.d")
_SYSTEM_BUS = "/run/dbus/system_bus_socket"
_TCSD_PORT = 30003
_TCSD_SECONDS = 60
_VALID_WITH_SYSTEM_PARENT = 3


def command(tree: Path, ours: Sequence[str], program: Sequence[str]) -> list[str]:
    """Return a command line that runs `program` with the files of `tree` in the places `ours`."""
    group = next((one.gr_gid for one in grp.getgrall() if one.gr_name == "tss"), 0)
    flags = [f"-t{tree}", f"-g{group}", *(f"-o{path}" for path in ours), *_ways_to_host()]
    return [str(paths.SUPERVISOR), *flags, "--", *program]


@functools.cache
def obstacle() -> str | None:
    """Return why no program can be supervised here. Raise if it could then reach a real TPM."""
    done = processes.run([paths.SUPERVISOR, *_ways_to_host()])
    if not done.returncode:
        return None
    cause = done.stderr.strip().removeprefix("swtpm-timing: ") or "its memory cannot be read"
    if _ways_to_host():
        raise Error(
            f"the program could reach this machine's own TPM, since {cause}. Run it as a user who"
            " cannot open /dev/tpm*, or in a VM"
        )
    return cause


def _ways_to_host() -> list[str]:
    """Return the supervisor's options that close them."""
    mounts = Path("/proc/self/mounts").read_text(errors="replace")
    folders = {"/dev", *re.findall(r"^\S+ (\S+) devtmpfs ", mounts, re.MULTILINE)}
    devices = [one for name in folders for one in Path(name).glob("tpm*") if not one.is_symlink()]
    flags = [f"-c{one}" for one in devices if os.access(one, os.R_OK) or os.access(one, os.W_OK)]
    if devices and any(one for name in _BUS_POLICIES for one in Path(name).glob("*abrmd*")):
        flags.append(f"-s{_SYSTEM_BUS}")
    if devices and Path("/sys/class/tpm/tpm0/device/caps").exists():  # Only a TPM 1.2 has that.
        flags.append(f"-p{_TCSD_PORT}")
    return flags


def write_sysfs(tree: Path, tpm_version: str, event_log: bytes) -> None:
    """Make the files by which programs find a TPM, and its firmware's log."""
    numbers = {"tpm": "10:224", **({"tpmrm": "253:65536"} if tpm_version == "2.0" else {})}
    for kind, number in numbers.items():
        (folder := tree / _PLATFORM / kind / f"{kind}0").mkdir(parents=True)
        (folder / "dev").write_text(f"{number}\n")
        (folder / "uevent").write_text(f"DEVNAME={kind}0\n")
        (folder / "device").symlink_to("../../../swtpm-timing")
        (tree / "sys/class" / kind).mkdir(parents=True)
        link = tree / "sys/class" / kind / folder.name
        link.symlink_to(os.path.relpath(folder, link.parent))
    (tree / _PLATFORM / "driver").symlink_to("../../../bus/platform/drivers/tpm_tis")
    (tree / _PLATFORM / "tpm/tpm0/tpm_version_major").write_text(f"{tpm_version[0]}\n")
    for folder in (tree / _PLATFORM, tree / _PLATFORM / "tpm/tpm0") * (tpm_version == "1.2"):
        (folder / "caps").write_text("Manufacturer: 0x49424d00\nTCG version: 1.2\n")
    if event_log:
        (tree / _LOG).mkdir(parents=True)
        (tree / _LOG / "binary_bios_measurements").write_bytes(event_log)


@contextmanager
def tcsd(tree: Path, storage: Path, *, is_owned: bool) -> Iterator[int | None]:
    """Run TrouSerS's daemon on the device in `tree`. Yield its port, or None if there is none."""
    if not (program := shutil.which("tcsd", path=SYSTEM_PATH)):
        yield None
        return
    # It has a tree of its own, so that programs can open /dev/tpm0 beside it.
    own = tree / "tcsd"
    for name in ("dev", "etc", "var/lib"):
        (own / name).mkdir(parents=True)
    storage.mkdir(0o700, exist_ok=True)
    if is_owned and not (storage / "system.data").exists():
        (storage / "system.data").write_bytes(_storage_with_srk())
    (own / "var/lib/tpm").symlink_to(storage)
    (own / "dev/tpm0").symlink_to(tree / "dev/tpm0")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (own / "etc/tcsd.conf").write_text(f"port = {port}\ndisable_ipv6 = 1\n")
    (own / "etc/tcsd.conf").chmod(0o640)
    line = command(own, ["/dev/tpm0", "/etc/tcsd.conf", "/var/lib/tpm"], [program, "--foreground"])
    with (own / "log").open("wb") as log:
        daemon = subprocess.Popen(
            line,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lifetime.end_with_parent,  # noqa: PLW1509
        )
    try:
        deadline = time.monotonic() + _TCSD_SECONDS
        while not _listens(port):
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise Error(f"tcsd did not start:\n{tail((own / 'log').read_text())}")
            time.sleep(0.005)
        yield port
    finally:
        daemon.kill()
        daemon.wait()


def _storage_with_srk() -> bytes:
    """Return tcsd's file as taking ownership through it would leave that: with a blank SRK."""
    modulus, uuid = bytes(256), (1).to_bytes(16)
    rsa = struct.pack(">IHH4I", 1, 3, 1, 12, 2048, 2, 0)
    key = (
        struct.pack(">IHIB", 0x01010000, 0x11, 0, 1)
        + rsa
        + struct.pack(">II256sI", 0, 256, modulus, 0)
    )
    sizes = struct.pack("<HHIH", len(modulus), len(key), 0, _VALID_WITH_SYSTEM_PARENT)
    return struct.pack("<BI", 1, 1) + uuid + bytes(16) + sizes + modulus + key


def _listens(port: int) -> bool:
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False

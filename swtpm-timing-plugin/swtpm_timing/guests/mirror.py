"""Where Debian's packages come from: the host's apt knows."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing.errors import Error

VARIABLE = "SWTPM_TIMING_MIRROR"
SUITE = "bookworm"

_HOST_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def sources(suite: str = SUITE) -> list[str]:
    """Return sources.list lines for a suite, on the mirrors that the host uses."""
    if chosen := os.environ.get(VARIABLE):
        return [f"deb {chosen} {suite} main"]
    targets = _ask("apt-get", "indextargets", "--format=$(ORIGIN)|$(LABEL)|$(REPO_URI)")
    return sources_from(targets, suite)


def sources_from(targets: str, suite: str = SUITE) -> list[str]:
    """Choose Debian's own archives from apt's lines of "origin|label|address"."""
    rows = [line.split("|", 2) for line in targets.splitlines()]
    by_label = {label: address for origin, label, address in reversed(rows) if origin == "Debian"}
    if "Debian" not in by_label:
        raise Error(
            "the host's apt knows no Debian mirror: run `apt-get update`, "
            f"or set {VARIABLE} to a mirror's address"
        )
    suites = {"Debian": suite} | (
        {} if suite == "sid" else {"Debian-Security": f"{suite}-security"}
    )
    return [f"deb {by_label[key]} {name} main" for key, name in suites.items() if key in by_label]


def apt_settings() -> str:
    """Return the host's proxies, and how old it lets a mirror be, in the syntax of apt.conf."""
    lines = _ask("apt-config", "dump", "--no-empty", "Acquire::http", "Acquire::https").splitlines()
    proxies = [f"{line}\n" for line in lines if "::proxy" in line.lower()]
    for scheme in ("http", "https"):
        if proxy := os.environ.get(f"{scheme}_proxy"):
            proxies.insert(0, f'Acquire::{scheme}::Proxy "{proxy}";\n')
    dates = _ask("apt-config", "dump", "--no-empty", "Acquire::Check-Valid-Until")
    return "".join(['Acquire::Languages "none";\n', 'Acquire::Retries "3";\n', dates, *proxies])


@contextmanager
def reachable_from(root: Path, suite: str = SUITE) -> Iterator[None]:
    """Give a tree the host's mirror settings, and afterwards remove them and apt's downloads."""
    borrowed = root / "etc/apt/host"
    borrowed.mkdir()
    if Path(_HOST_CERTIFICATES).exists():
        shutil.copy(_HOST_CERTIFICATES, borrowed / "ca.crt")
    settings = root / "etc/apt/apt.conf.d/00host"
    settings.write_text(apt_settings() + 'Acquire::https::CaInfo "/etc/apt/host/ca.crt";\n')
    (root / "etc/apt/sources.list").write_text("\n".join([*sources(suite), ""]))
    own = {name: (root / name).read_bytes() for name in ("etc/hosts", "etc/resolv.conf")}
    for name in own:
        shutil.copyfile(Path("/", name), root / name)
    yield
    for name, content in own.items():
        (root / name).write_bytes(content)
    settings.unlink()
    (root / "etc/apt/sources.list").write_text("")  # an address may hold a password
    shutil.rmtree(borrowed)
    for fetched in ("var/cache/apt", "var/lib/apt/lists"):
        for path in (root / fetched).rglob("*"):
            if path.is_file():
                path.unlink()


def _ask(*command: str) -> str:
    return processes.run(command).stdout

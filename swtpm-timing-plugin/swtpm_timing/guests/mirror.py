"""Lends the host's Debian mirror to an image's tree, without writing outside that tree."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing.errors import Error

VARIABLE = "SWTPM_TIMING_MIRROR"
SUITE = "bookworm"

_HOST_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
_LENT_CERTIFICATES = "etc/apt/host-ca.crt"
_MAX_LINKS = 40


def sources(suite: str = SUITE) -> list[str]:
    """Return sources.list lines for a suite, on the mirrors that the host uses.

    A host of another distribution gets none, which leaves the choice to mmdebstrap.
    """
    if chosen := os.environ.get(VARIABLE):
        return [f"deb {chosen} {suite} main"]
    targets = _ask("apt-get", "indextargets", "--format=$(ORIGIN)|$(LABEL)|$(REPO_URI)")
    return sources_from(targets, suite)


def sources_from(targets: str, suite: str = SUITE) -> list[str]:
    """Choose Debian's own archives from apt's lines of "origin|label|address"."""
    rows = [line.split("|", 2) for line in targets.splitlines()]
    by_label = {label: address for origin, label, address in reversed(rows) if origin == "Debian"}
    if not rows:
        raise Error(
            "the host's apt knows no mirror: run `apt-get update`, "
            f"or set {VARIABLE} to a mirror's address"
        )
    if "Debian" not in by_label:
        return []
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


def inside(root: Path, path: str | Path) -> Path:
    """Return the host's path of a file in a tree, following links as a chroot would.

    Use it for every access to a tree: the host would follow an absolute link out of it.
    """
    found, parts, links = root, list(Path("/", path).parts[1:]), 0
    while parts:
        part = parts.pop(0)
        if part == "..":
            found = root if found == root else found.parent
        elif not (found / part).is_symlink():
            found /= part
        elif (links := links + 1) > _MAX_LINKS:
            raise Error(f"{path} in the image is a loop of symbolic links")
        else:
            target = (found / part).readlink()
            found = root if target.is_absolute() else found
            parts[:0] = target.parts[target.is_absolute() :]
    return found


@contextmanager
def lent(root: Path, path: str, content: bytes, mode: int = 0o644) -> Iterator[None]:
    """Put a file into a tree for a while. Afterwards put back the file or link that was there."""
    file = inside(root, Path(path).parent) / Path(path).name
    own = file.with_name(f".{file.name}.swtpm-timing")
    if os.path.lexists(file):
        file.rename(own)
    file.write_bytes(content)
    file.chmod(mode)
    yield
    file = inside(root, Path(path).parent) / file.name  # The tree's programs have run since.
    file.unlink(missing_ok=True)
    if os.path.lexists(own := file.with_name(own.name)):
        own.rename(file)


@contextmanager
def reachable_from(root: Path, suite: str = SUITE) -> Iterator[None]:
    """Give a tree the host's mirror settings, and afterwards remove them and apt's downloads."""
    settings = f'{apt_settings()}Acquire::https::CaInfo "/{_LENT_CERTIFICATES}";\n'
    files = {name: Path("/", name).read_bytes() for name in ("etc/hosts", "etc/resolv.conf")}
    files["etc/apt/apt.conf.d/00host"] = settings.encode()
    if _HOST_CERTIFICATES.exists():
        files[_LENT_CERTIFICATES] = _HOST_CERTIFICATES.read_bytes()
    if lines := sources(suite):
        files["etc/apt/sources.list"] = "\n".join([*lines, ""]).encode()
    elif not inside(root, "etc/apt/sources.list").read_bytes():
        raise Error(f"this guest was built on another host: set {VARIABLE} to a Debian mirror")
    with ExitStack() as stack:
        for name, content in files.items():
            stack.enter_context(lent(root, name, content))
        yield
    for downloads in ("var/cache/apt", "var/lib/apt/lists"):
        for folder, _, names in os.walk(inside(root, downloads)):
            for name in names:
                Path(folder, name).unlink()


def _ask(*command: str) -> str:
    return processes.run(command).stdout

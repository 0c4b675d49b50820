"""Makes a clean Debian tree from the host's apt mirror, and runs scripts in it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import click

from swtpm_timing._support.messages import quiet
from swtpm_timing.cli.output import progress
from swtpm_timing.errors import Error
from swtpm_timing.guests import cache, mirror, steps

SOURCE = Path(__file__).resolve().parents[2]
USER = "user"
CHECKOUT = Path("/home", USER, "swtpm-timing")

_ENTER = Path(__file__).with_name("enter")
# Beyond Debian's required packages and apt. The init reaps daemons.
_PACKAGES = ("ca-certificates", "sudo", "tini")
# How the host reaches Debian's and Python's packages.
_HOST_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf")
_HOST_CERTIFICATES = Path("/usr/local/share/ca-certificates")
_HOST_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL", "TERM")
_SAY_WHERE = """trap 'echo "failed: $BASH_COMMAND" >&2' ERR"""
_PREPARE = f"""
useradd --create-home --shell /bin/bash {USER}
echo '{USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
echo 'Defaults !fqdn, env_keep += "DEBIAN_FRONTEND {" ".join(_HOST_VARIABLES)}"' >/etc/sudoers.d/env
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/unsafe-io
update-ca-certificates >/dev/null
apt-get update -qq
apt-get dist-upgrade -qq >/dev/null
"""


@dataclass
class Chroot:
    """A tree with an ordinary user who may use sudo. `shared` maps host folders to ones in it."""

    root: Path
    shared: dict[Path, Path] = field(default_factory=dict)

    def path(self, inside: str | Path) -> Path:
        """Return where the host sees one of the tree's files."""
        return self.root / Path(inside).relative_to("/")

    def command(self, *command: str, namespaces: tuple[str, ...] = ()) -> list[str]:
        """Return a command line that makes `command` the first process of the tree."""
        return [
            *steps.KILLED_WITH_PARENT,
            *("unshare", "--mount", "--pid", "--ipc", "--uts", *namespaces, "--kill-child"),
            *(str(_ENTER), str(self.root)),
            *(str(folder) for pair in self.shared.items() for folder in pair),
            *("--", *command),
        ]

    def run(self, script: str, *, user: str = USER, env: Mapping[str, str] | None = None) -> None:
        """Run a bash script in the user's home. Its mounts and daemons end with it."""
        call(self.command("tini", "--", *as_user(user, script, env)), script)

    def copy_source(self) -> None:
        """Give the user a copy of the working tree at `CHECKOUT`."""
        shutil.rmtree(self.path(CHECKOUT), ignore_errors=True)
        copy_source(self.path(CHECKOUT))
        self.run(f"chown -R {USER}: {CHECKOUT}", user="root")


def copy_source(destination: Path) -> None:
    """Copy the working tree, without its history and what builds and tools have left in it."""

    def ignored(folder: str, names: list[str]) -> set[str]:
        at_the_top = (".git", ".venv", ".*_cache", "build") if Path(folder) == SOURCE else ()
        return shutil.ignore_patterns("__pycache__", *at_the_top)(folder, names)

    shutil.copytree(SOURCE, destination, symlinks=True, ignore=ignored)


def call(command: list[str], what: str) -> None:
    status = subprocess.run(command, stdin=subprocess.DEVNULL, umask=0o022, check=False).returncode
    if status:
        raise Error(f"this failed in the chroot, with status {status}:\n{what}")


def as_user(user: str, script: str, env: Mapping[str, str] | None = None) -> list[str]:
    """Return a command line that runs a bash script as after a login, and stops at any failure."""
    variables = {name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ}
    variables |= {"LANG": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive", **(env or {})}
    return [
        *("runuser", "--login", user, "--command", 'exec env "$@"', "--", "login"),
        *(f"{name}={value}" for name, value in variables.items()),
        *("bash", "-Eeuo", "pipefail", "-c", f"{_SAY_WHERE}\n{script}"),
    ]


@contextmanager
def clean(suite: str, keep: Path | None = None) -> Iterator[Chroot]:
    """Yield a new, up-to-date tree of `suite` with a copy of the source, and remove it afterwards.

    A tree in the folder `keep` stays, and is used again as it was left.
    """
    if os.geteuid():
        raise Error("a chroot needs root: use sudo")
    with tempfile.TemporaryDirectory(prefix="swtpm-timing-chroot-", dir="/var/tmp") as scratch:
        folder = keep.absolute() if keep else Path(scratch)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        chroot = Chroot(folder / suite)
        if not chroot.root.exists():
            _unpack(suite, chroot)
        chroot.copy_source()
        yield chroot


def _unpack(suite: str, chroot: Chroot) -> None:
    archive = _bootstrap(suite) / "root.tar"
    progress(f"Unpacking a clean Debian {suite} in {chroot.root}")
    chroot.root.mkdir()
    tar: list[str | Path] = ["tar", "--numeric-owner", "--xattrs", "--xattrs-include=*"]
    steps.run("Unpacking", [*tar, "-C", chroot.root, "-xf", archive], quiet)
    for name in _HOST_FILES:
        if Path(name).exists():
            shutil.copyfile(name, chroot.path(name))
    if _HOST_CERTIFICATES.exists():
        shutil.copytree(_HOST_CERTIFICATES, chroot.path(_HOST_CERTIFICATES), dirs_exist_ok=True)
    chroot.path("/etc/apt/apt.conf.d/00host").write_text(mirror.apt_settings())
    chroot.run(_PREPARE, user="root")


def _bootstrap(suite: str) -> Path:
    sources = mirror.sources(suite)

    def make(folder: Path) -> None:
        settings = folder / "apt.conf"
        settings.write_text(mirror.apt_settings())
        command = [
            *("env", f"TMPDIR={folder}", "mmdebstrap", "--mode=root", "--variant=minbase"),
            *(f"--include={','.join(_PACKAGES)}", f"--aptopt={settings}"),
            '--customize-hook=rm "$1"/etc/apt/apt.conf.d/99mmdebstrap',
            *(suite, f"{folder}/root.tar", *sources),
        ]
        steps.run(f"Building Debian {suite} with mmdebstrap, once", command, progress)

    return cache.entry(f"chroot-{suite}", [_PACKAGES, sources], make, progress)


keep_option = click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the chroot in this folder, and use the one that is there.",
)

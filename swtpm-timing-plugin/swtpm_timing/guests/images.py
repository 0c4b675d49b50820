"""Guest images, in three cached stages: mmdebstrap's tree, the base image, and layers over it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support import paths
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.errors import Error
from swtpm_timing.guests import cache, mirror, steps

RECIPE = paths.DATA / "vm-images" / "debian-12"
ANSIBLE = paths.DATA / "ansible"

FOREIGN = "foreign"  # a file that marks a user's own image

_DISK_SIZE = "4G"  # sparse
_FOR_HOSTS = ("host.yml", "roles/swtpm_timing_host/")
_SSH_FILES = ("id_ed25519", "known_hosts")


@dataclass(frozen=True)
class Image:
    """A folder that holds disk.raw, vmlinuz, initrd.img, and id_ed25519 and known_hosts for ssh."""

    folder: Path

    @property
    def digest(self) -> str:
        """The SHA-256 of the image's files as a tar archive. It differs between two builds."""
        return (self.folder / "digest").read_text()

    @property
    def is_foreign(self) -> bool:
        return (self.folder / FOREIGN).exists()

    def read(self, path: str) -> bytes:
        """Return a file as it was built, whatever a guest has done to its own copy of the disk."""
        command: list[str | Path] = ["debugfs", "-R", f'cat "{path}"', "disk.raw"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
        # Its status is 0 even then. The first line of stderr is its version.
        if complaint := done.stderr.decode(errors="replace").partition("\n")[2].strip():
            raise Error(f"cannot read {path} in the image: {complaint}")
        return done.stdout


@dataclass(frozen=True)
class Layer:
    """What to add to the base image: packages, then a playbook that reads `inputs`."""

    name: str
    packages: Sequence[str] = ()
    playbook: Path | None = None
    inputs: Sequence[tuple[str, str]] = ()  # as `cache.contents` gives them


def build(layer: Layer | None = None, progress: Progress = quiet) -> Image:
    """Return the base image, or a layer over it, making whichever stages the cache lacks."""
    base = _base(progress)
    if layer is None or not (layer.packages or layer.playbook):
        return base

    def make(folder: Path) -> None:
        playbooks = [ANSIBLE / "packages.yml"] if layer.packages else []
        playbooks += [layer.playbook] if layer.playbook else []
        with _tree(base.folder, folder, progress) as root:
            _provision(f"Provisioning {layer.name}", root, playbooks, layer.packages, progress)
        (folder / "root.tar").unlink()  # nothing is built over a layer
        for name in _SSH_FILES:
            shutil.copy(base.folder / name, folder)

    inputs = [base.digest, list(layer.packages), list(layer.inputs)]
    return Image(cache.entry(f"image-{layer.name}", inputs, make, progress))


def _base(progress: Progress) -> Image:
    def make(folder: Path) -> None:
        with _tree(_bootstrap(progress), folder, progress) as root:
            overlay = ["cp", "-rT", "--no-preserve=mode", f"{RECIPE}/root", str(root)]
            steps.run("Copying the guest's settings", overlay, quiet)
            configure = ["chroot", str(root), "sh", "-c", (RECIPE / "configure").read_text()]
            steps.run("Configuring the guest", configure, progress)
            _make_ssh_keys(root, folder)
            title = "Installing TrouSerS and tpm2-tools with Ansible"
            _provision(title, root, [ANSIBLE / "guest.yml"], (), progress)

    for_guests = [file for file in cache.contents(ANSIBLE) if not file[0].startswith(_FOR_HOSTS)]
    inputs = [cache.contents(RECIPE), for_guests]
    return Image(cache.entry("image", inputs, make, progress))


def _bootstrap(progress: Progress) -> Path:
    lines = (RECIPE / "packages.txt").read_text().splitlines()
    packages = [line for line in lines if line and not line.startswith("#")]

    def make(folder: Path) -> None:
        _require_root()
        settings = folder / "apt.conf"
        settings.write_text(mirror.apt_settings())
        command: list[str | Path] = [
            *("env", f"TMPDIR={folder}", "mmdebstrap", "--mode=root", "--variant=apt"),
            *("--architectures=amd64", f"--include={','.join(packages)}"),
            *(f"--dpkgopt={RECIPE / 'dpkg.cfg'}", f"--aptopt={settings}"),
            '--customize-hook=rm "$1"/etc/apt/apt.conf.d/99mmdebstrap',
            *(mirror.SUITE, f"{folder}/root.tar", *mirror.sources()),
        ]
        steps.run("Building a Debian 12 guest with mmdebstrap, once", command, progress)
        settings.unlink()

    inputs = [mirror.SUITE, packages, (RECIPE / "dpkg.cfg").read_text()]
    return cache.entry("bootstrap", inputs, make, progress)


@contextmanager
def _tree(parent: Path, folder: Path, progress: Progress) -> Iterator[Path]:
    """Unpack the parent's files for the caller to change, then make an image of them."""
    _require_root()
    root, archive = folder / "root", folder / "root.tar"
    root.mkdir()
    tar: list[str | Path] = ["tar", "--numeric-owner", "--xattrs", "--xattrs-include=*", "-C", root]
    steps.run("Unpacking the image", [*tar, "-xf", parent / "root.tar"], quiet)
    yield root
    steps.run("Packing the image", [*tar, "-cf", archive, "."], progress)
    (folder / "digest").write_text(cache.file_digest(archive))
    for name in ("vmlinuz", "initrd.img"):
        shutil.copyfile(root / name, folder / name)
    mkfs: list[str | Path] = ["mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root]
    steps.run("Making the disk", [*mkfs, folder / "disk.raw", _DISK_SIZE], progress)
    shutil.rmtree(root)


def _provision(
    title: str, root: Path, playbooks: list[Path], packages: Sequence[str], progress: Progress
) -> None:
    variables: dict[str, object] = {"ansible_connection": "tree", "ansible_host": str(root)}
    if packages:
        variables["debian_packages_names"] = list(packages)
    no_daemons = root / "usr/sbin/policy-rc.d"
    no_daemons.write_text("#!/bin/sh\nexit 101\n")
    no_daemons.chmod(0o755)
    # Ansible's temporary files land beside the tree, and go with it if the build is cut short.
    program = ["env", f"TMPDIR={root.parent}", sys.executable, "-Pm", f"{__package__}.playbooks"]
    with mirror.reachable_from(root):
        steps.run(title, [*program, json.dumps(variables), *playbooks], progress)
    no_daemons.unlink()


def _make_ssh_keys(root: Path, folder: Path) -> None:
    keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "swtpm-timing", "-f"]
    steps.run("Making an ssh key", [*keygen, folder / "id_ed25519"], quiet)
    (root / "root/.ssh").mkdir(0o700, exist_ok=True)
    (folder / "id_ed25519.pub").rename(root / "root/.ssh/authorized_keys")
    host_key = (root / "etc/ssh/ssh_host_ed25519_key.pub").read_text()
    (folder / "known_hosts").write_text(f"guest {host_key}")


def _require_root() -> None:
    if os.geteuid():
        raise Error("building a guest image needs root: run this with sudo")

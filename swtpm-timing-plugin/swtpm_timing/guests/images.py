"""Guest images, in three cached stages: mmdebstrap's tree, the base image, and layers over it."""

import hashlib
import json
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support import outfile, paths, processes
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing._support.system import SYSTEM_PATH, system_tool
from swtpm_timing.errors import Error
from swtpm_timing.guests import cache, mirror, steps
from swtpm_timing.guests.mirror import inside

RECIPES = paths.DATA / "vm-images"
DEFAULT_BASE = "debian-12"
SUITES = {DEFAULT_BASE: mirror.SUITE, "debian-13": "trixie"}
RECIPE = RECIPES / DEFAULT_BASE  # all bases share its dpkg.cfg and root/
ANSIBLE = paths.DATA / "ansible"

BUILD = "build"  # differs between two builds, whose disks do
PACKAGES = "packages.txt"
DPKG_QUERY = ("dpkg-query", "--show", "--showformat=${binary:Package} ${Version}\\n")

# Files that only some images have.
KEY = "id_ed25519"  # the private key that logs in
FOREIGN = "foreign"  # marks a user's own image
FIRMWARE = "firmware"  # of an image that boots itself: "bios", "uefi" or "secure-boot"
VARIABLES = "variables.fd"  # UEFI's, if they are not to be OVMF's own
USER = "user"  # who logs in, if not root
SEED = "seed.img"  # for cloud-init
CREDENTIALS = "credentials"  # for systemd: a line for each string of SMBIOS

FOR_QEMU = (".", "disk.raw", "vmlinuz", "initrd.img", SEED)

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_DISK_SIZE = "4G"  # sparse
_FOR_HOSTS = ("host.yml", "roles/swtpm_timing_host/")
_SSH_FILES = (KEY, "known_hosts")


@dataclass(frozen=True)
class Image:
    """A folder that holds disk.raw, vmlinuz, initrd.img, and id_ed25519 and known_hosts for ssh."""

    folder: Path

    @property
    def digest(self) -> str:
        """The SHA-256 of its recipe and its packages' versions, or of a user's own disk."""
        return (self.folder / "digest").read_text()

    @property
    def build(self) -> str:
        return (self.folder / BUILD).read_text()

    @property
    def is_foreign(self) -> bool:
        return self.has(FOREIGN)

    @property
    def firmware(self) -> str:
        """Empty if QEMU is to load the kernel."""
        return self.text(FIRMWARE) or ("bios" if self.is_foreign else "")

    @property
    def user(self) -> str | None:
        """None if there is no way in."""
        return (self.text(USER) or "root") if self.has(KEY) else None

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def text(self, name: str) -> str:
        return (self.folder / name).read_text() if self.has(name) else ""

    def read(self, path: str) -> bytes:
        """Return a file as it was built, whatever a guest has done to its own copy of the disk."""
        command: list[str | Path] = [system_tool("debugfs"), "-R", f'cat "{path}"', "disk.raw"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
        # Its status is 0 even then. The first line of stderr is its version.
        if complaint := done.stderr.decode(errors="replace").partition("\n")[2].strip():
            raise Error(f"cannot read {path} in the image: {complaint}")
        return done.stdout


@dataclass(frozen=True)
class Layer:
    """What to add to a base image: packages, then a playbook that reads `inputs`.

    The command `make_disk` then runs in the tree, and leaves a /disk.raw that boots by UEFI.
    """

    name: str
    packages: Sequence[str] = ()
    playbook: Path | None = None
    inputs: Sequence[tuple[str, str]] = ()  # as `cache.contents` gives them
    base: str = DEFAULT_BASE
    make_disk: str = ""


def build(layer: Layer | None = None, progress: Progress = quiet) -> Image:
    """Return the base image, or a layer over it, making whichever stages the cache lacks."""
    base = _base(layer.base if layer else DEFAULT_BASE, progress)
    if layer is None or not (layer.packages or layer.playbook or layer.make_disk):
        return base

    def make(folder: Path) -> None:
        playbooks = [ANSIBLE / "packages.yml"] if layer.packages else []
        playbooks += [layer.playbook] if layer.playbook else []
        with _tree(base.folder, folder, inputs, progress) as root:
            if playbooks:
                title = f"Provisioning {layer.name}"
                _provision(title, root, layer.base, playbooks, layer.packages, progress)
            if layer.make_disk:
                _make_own_disk(layer.make_disk, root, folder, progress)
        (folder / "root.tar").unlink()  # nothing is built over a layer
        for name in _SSH_FILES:
            shutil.copy(base.folder / name, folder)

    inputs = [base.digest, list(layer.packages), list(layer.inputs), layer.make_disk]
    return Image(cache.entry(f"image-{layer.name}", inputs, make, progress))


def _base(name: str, progress: Progress) -> Image:
    recipe = RECIPES / name

    def make(folder: Path) -> None:
        with _tree(_bootstrap(name, progress), folder, inputs, progress) as root:
            _copy_into(root, RECIPE / "root")
            configure = ["chroot", str(root), "sh", "-c", (recipe / "configure").read_text()]
            steps.run("Configuring the guest", configure, progress, root)
            _make_ssh_keys(root, folder)
            title = "Installing TrouSerS and tpm2-tools with Ansible"
            _provision(title, root, name, [ANSIBLE / "guest.yml"], (), progress)

    for_guests = [file for file in cache.contents(ANSIBLE) if not file[0].startswith(_FOR_HOSTS)]
    inputs = [*map(cache.contents, dict.fromkeys([RECIPE, recipe])), for_guests]
    return Image(cache.entry("image", inputs, make, progress))


def _bootstrap(name: str, progress: Progress) -> Path:
    suite = SUITES[name]
    lines = (RECIPES / name / "packages.txt").read_text().splitlines()
    packages = [line for line in lines if line and not line.startswith("#")]

    def make(folder: Path) -> None:
        steps.require_namespaces()
        sources = mirror.sources(suite)
        settings = folder / "apt.conf"
        settings.write_text(mirror.apt_settings())
        command: list[str | Path] = [
            *("env", f"TMPDIR={folder}", "mmdebstrap", "--mode=root", "--variant=apt"),
            *("--format=tar", f"--keyring={_KEYRING}"),
            *("--architectures=amd64", f"--include={','.join(packages)}"),
            *(f"--dpkgopt={RECIPE / 'dpkg.cfg'}", f"--aptopt={settings}"),
            '--customize-hook=rm "$1"/etc/apt/apt.conf.d/99mmdebstrap',
            # The host's addresses may hold a password.
            *(['--customize-hook=: >"$1"/etc/apt/sources.list'] if sources else []),
            *(suite, f"{folder}/root.tar", *sources),
        ]
        steps.run(
            f"Building a {name.replace('-', ' ').title()} guest with mmdebstrap, once",
            command,
            progress,
        )
        settings.unlink()

    inputs = [suite, packages, (RECIPE / "dpkg.cfg").read_text()]
    return cache.entry("bootstrap", inputs, make, progress)


@contextmanager
def _tree(
    parent: Path, folder: Path, inputs: Sequence[object], progress: Progress
) -> Iterator[Path]:
    """Unpack the parent's files for the caller to change, then make an image of them."""
    steps.require_namespaces()
    root, archive = folder / "root", folder / "root.tar"
    root.mkdir()
    tar: list[str | Path] = ["tar", "--numeric-owner", "--xattrs", "--xattrs-include=*", "-C", root]
    try:
        steps.run(
            "Unpacking the image", [*tar, "--exclude=./dev/*", "-xf", parent / "root.tar"], quiet
        )
        yield root
        steps.run("Packing the image", [*tar, "-cf", archive, "."], progress)
        packages = processes.output([*DPKG_QUERY, f"--admindir={inside(root, 'var/lib/dpkg')}"])
        (folder / PACKAGES).write_text(packages)
        (folder / "digest").write_text(
            hashlib.sha256(repr([inputs, packages]).encode()).hexdigest()
        )
        (folder / BUILD).write_text(uuid.uuid4().hex)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copyfile(inside(root, name), folder / name)
        if not (folder / "disk.raw").exists():
            mkfs: list[str | Path] = [
                "mke2fs",
                "-q",
                "-t",
                "ext4",
                "-O",
                "^has_journal",
                "-d",
                root,
            ]
            steps.run("Making the disk", [*mkfs, folder / "disk.raw", _DISK_SIZE], progress)
    finally:
        steps.run("Removing the tree", ["rm", "-rf", root], quiet)  # Some files have other owners.


def _copy_into(root: Path, overlay: Path) -> None:
    for source in sorted(overlay.rglob("*")):
        target = inside(root, source.relative_to(overlay))
        if source.is_file():
            outfile.write(target, source.read_bytes(), 0o644)
        elif not target.exists():
            target.mkdir()
            target.chmod(0o755)


def _make_own_disk(command: str, root: Path, folder: Path, progress: Progress) -> None:
    enter = ["unshare", "--mount-proc", f"--root={root}", "env", "-i", f"PATH={SYSTEM_PATH}"]
    steps.run("Making the disk", [*enter, "sh", "-c", command], progress, root)
    if not (disk := inside(root, "disk.raw")).is_file():
        raise Error(f"`{command}` made no /disk.raw")
    disk.rename(folder / "disk.raw")
    (folder / FIRMWARE).write_text("uefi")


def _provision(
    title: str,
    root: Path,
    base: str,
    playbooks: list[Path],
    packages: Sequence[str],
    progress: Progress,
) -> None:
    variables: dict[str, object] = {"ansible_connection": "tree", "ansible_host": str(root)}
    if packages:
        variables["debian_packages_names"] = list(packages)
    # Ansible's temporary files land beside the tree, and go with it if the build is cut short.
    program = ["env", f"TMPDIR={root.parent}", sys.executable, "-Pm", f"{__package__}.playbooks"]
    no_daemons = mirror.lent(root, "usr/sbin/policy-rc.d", b"#!/bin/sh\nexit 101\n", 0o755)
    with no_daemons, mirror.reachable_from(root, SUITES[base]):
        steps.run(title, [*program, json.dumps(variables), *playbooks], progress, root)


def new_key(folder: Path) -> str:
    """Give an image's folder a key for ssh, and return its public half."""
    keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "swtpm-timing", "-f"]
    processes.output([*keygen, folder / KEY])
    return (folder / f"{KEY}.pub").read_text()


def _make_ssh_keys(root: Path, folder: Path) -> None:
    inside(root, "root/.ssh").mkdir(0o700, exist_ok=True)
    inside(root, "root/.ssh/authorized_keys").write_text(new_key(folder))
    host_key = inside(root, "etc/ssh/ssh_host_ed25519_key.pub").read_text()
    (folder / "known_hosts").write_text(f"guest {host_key}")

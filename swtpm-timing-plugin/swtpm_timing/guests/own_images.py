"""A user's own image: its disk, and the way to log in. It boots itself, and is never written."""

import base64
import hashlib
import json
import os
import shutil
import struct
import tempfile
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing._support.messages import Progress
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import cache, images, steps

_FORMATS = ("qcow2", "raw")
_HEAD_BYTES = 64 << 10
_BOOT_CODE, _MBR_TYPES, _SIGNATURE = slice(0, 440), slice(450, 510, 16), slice(510, 512)
_MBR_ESP = 0xEF
_GPT_ESP = uuid.UUID("c12a7328-f81f-11d2-ba4b-00a0c93ec93b").bytes_le
_GPT_ENTRIES = slice(1024, 1024 + 128 * 128)


LOGIN_METHODS = ("cloud-init", "credentials", "ssh", "none")

_NEW_USER = "swtpm_timing"  # cloud-init writes no rule of doas for a name with a hyphen


@dataclass(frozen=True)
class Disk:
    """`files` are the image and then its backing files."""

    files: tuple[Path, ...]
    format: str
    has_boot_code: bool
    has_esp: bool

    @property
    def path(self) -> Path:
        return self.files[0]

    @cached_property
    def digest(self) -> str:
        own, *backing = map(cache.file_digest, self.files)
        return hashlib.sha256(" ".join([own, *backing]).encode()).hexdigest() if backing else own


def inspect_disk(path: Path) -> Disk:
    chain = [_describe(path, None)]
    while backing := chain[-1].get("full-backing-filename"):
        if not Path(backing).is_file():
            raise InputError(f"{path} needs the backing file {backing}, which is not there")
        if any(Path(backing).samefile(one["filename"]) for one in chain):
            raise InputError(f"the backing files of {path} form a loop")
        chain.append(_describe(Path(backing), chain[-1].get("backing-filename-format")))
    head = _head(path, chain[0]["format"])
    if head[_SIGNATURE] != b"\x55\xaa":
        raise InputError(
            f"{path} is not a qcow2 image or a raw one that can boot: it has no partition table."
            " If it is compressed, unpack it"
        )
    types = (entry for (entry,) in struct.iter_unpack("16s112x", head[_GPT_ENTRIES]))
    return Disk(
        files=tuple(Path(os.path.normpath(one["filename"])) for one in chain),
        format=chain[0]["format"],
        has_boot_code=any(head[_BOOT_CODE]),
        has_esp=_MBR_ESP in head[_MBR_TYPES] or _GPT_ESP in types,
    )


def _describe(path: Path, known_format: str | None) -> dict[str, str]:
    flags = ["-f", known_format] if known_format else []
    facts = json.loads(_read(path, "info", "--output=json", *flags, str(path)))
    if facts["format"] not in _FORMATS:
        raise InputError(
            f"{path} is in the format {facts['format']}: use `qemu-img convert -O qcow2`"
        )
    if facts.get("encrypted") or "data-file" in facts.get("format-specific", {}).get("data", {}):
        raise InputError(f"{path} is encrypted or has a data file: copy it with `qemu-img convert`")
    return dict(facts)


def _head(path: Path, its_format: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "head")
        part = [f"bs={_HEAD_BYTES}", "count=1", f"if={path}", f"of={copy}"]
        _read(path, "dd", "-f", its_format, *part, into=copy)
        return copy.read_bytes().ljust(_HEAD_BYTES, b"\0")


def _read(path: Path, *arguments: str, into: Path | None = None) -> str:
    try:
        return steps.qemu_img(*arguments, writes=into)
    except Error as error:
        raise InputError(f"{path} cannot be read, or a VM is using it. {error}") from None


@dataclass(frozen=True)
class Login:
    """With "ssh", the image already lets `user` in with `key`. The others bring a key along."""

    method: str
    user: str = "root"
    key: Path | None = None

    def write_into(self, folder: Path) -> None:
        """Add to an image's folder what ssh and the VM need."""
        if self.key:
            _private_copy(self.key, folder / images.KEY)  # ssh goes by content, not by name
            (folder / images.USER).write_text(self.user)
        elif self.method == "cloud-init":
            _make_seed(folder, images.new_key(folder))
            (folder / images.USER).write_text(_NEW_USER)
        elif self.method == "credentials":
            value = base64.b64encode(images.new_key(folder).encode()).decode()
            credential = f"io.systemd.credential.binary:ssh.authorized_keys.root={value}"
            (folder / images.CREDENTIALS).write_text(credential)


def check_key(key: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _private_copy(key, Path(folder, "key"))
        done = processes.run(["ssh-keygen", "-y", "-P", "", "-f", Path(folder, "key")])
    if done.returncode:
        cause = "has a passphrase" if "passphrase" in done.stderr else "is not a private key of ssh"
        raise InputError(f"{key} {cause}")


def _private_copy(key: Path, copy: Path) -> None:
    copy.touch(0o600)
    shutil.copyfile(key, copy)


def _make_seed(folder: Path, public_key: str) -> None:
    """cloud-init's NoCloud source looks for a file system that is labelled CIDATA."""
    user = {
        "name": _NEW_USER,
        "shell": "/bin/sh",
        "sudo": "ALL=(ALL) NOPASSWD:ALL",
        "doas": [f"permit nopass {_NEW_USER}"],
        "ssh_authorized_keys": [public_key.strip()],
        # No password matches this. Without PAM, sshd takes the usual "!" for a locked account.
        "hashed_passwd": "*",
        "lock_passwd": False,
    }
    root = {key: user[key] for key in ("ssh_authorized_keys", "hashed_passwd", "lock_passwd")}
    settings = {"users": [user, {"name": "root", **root}], "disable_root": False}
    (folder / "user-data").write_text(f"#cloud-config\n{json.dumps(settings)}\n")
    (folder / "meta-data").write_text("instance-id: swtpm-timing\n")
    seed = folder / images.SEED
    processes.output(["mformat", "-C", "-f", "1440", "-v", "CIDATA", "-i", seed, "::"])
    processes.output(["mcopy", "-i", seed, folder / "user-data", folder / "meta-data", "::"])


@dataclass(frozen=True)
class OwnImage:
    """`firmware` is as `images.FIRMWARE` has it. `variables` is a store of UEFI's variables."""

    disk: Disk
    login: Login
    firmware: str
    variables: Path | None = None

    @property
    def settings(self) -> list[object]:
        """What decides a run beside the disk. Empty for the only settings of the first release."""
        variables = self.variables and cache.file_digest(self.variables)
        values: list[object] = [self.firmware, variables, self.login.method, self.login.user]
        return [] if values == ["bios", None, "ssh", "root"] else values


def adopt(own: OwnImage, progress: Progress) -> images.Image:
    """Return an image made of a copy of the disk."""
    disk, key = own.disk, own.login.key

    def copy(folder: Path) -> None:
        progress(f"Copying {disk.path.name}")
        raw = folder / "disk.raw"
        steps.qemu_img("convert", "-f", disk.format, "-O", "raw", disk.path, raw, writes=raw)

    def make(folder: Path) -> None:
        flat = cache.entry("disk", [disk.digest], copy, progress)
        (folder / "disk.raw").hardlink_to(flat / "disk.raw")
        (folder / "digest").write_text(disk.digest)
        (folder / images.BUILD).write_text(uuid.uuid4().hex)
        (folder / images.FOREIGN).touch()
        (folder / images.FIRMWARE).write_text(own.firmware)
        if own.variables:
            shutil.copyfile(own.variables, folder / images.VARIABLES)
        own.login.write_into(folder)

    inputs = [disk.digest, key and cache.file_digest(key), *own.settings]
    return images.Image(cache.entry("foreign", inputs, make, progress))

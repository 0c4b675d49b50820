"""The ways to get a shell in a user's image."""

import base64
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from swtpm_timing._support import processes
from swtpm_timing.errors import InputError
from swtpm_timing.guests import images

METHODS = ("cloud-init", "credentials", "ssh", "none")

_NEW_USER = "swtpm-timing"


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
        "ssh_authorized_keys": [public_key.strip()],
    }
    (folder / "user-data").write_text(f"#cloud-config\n{json.dumps({'users': [user]})}\n")
    (folder / "meta-data").write_text("instance-id: swtpm-timing\n")
    seed = folder / images.SEED
    processes.output(["mformat", "-C", "-f", "1440", "-v", "CIDATA", "-i", seed, "::"])
    processes.output(["mcopy", "-i", seed, folder / "user-data", folder / "meta-data", "::"])

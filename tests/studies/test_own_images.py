"""What is found out about a user's image before it boots."""

import struct
import subprocess
import uuid
from pathlib import Path

import pytest

from swtpm_timing.errors import InputError
from swtpm_timing.studies import definition

ESP = uuid.UUID("c12a7328-f81f-11d2-ba4b-00a0c93ec93b").bytes_le


@pytest.fixture(autouse=True)
def disks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code, entry in (("bios", b"\xeb", b""), ("uefi", b"", ESP), ("both", b"\xeb", ESP)):
        head = struct.pack("510s2s512x128s", code, b"\x55\xaa", entry)
        Path(f"{name}.raw").write_bytes(head.ljust(1 << 20, b"\0"))
    script = """
        qemu-img create -f qcow2 -F raw -b uefi.raw top.qcow2
        qemu-img create -f qcow2 -F raw -u -b gone.raw orphan.qcow2 1M
        qemu-img convert -O vmdk bios.raw other.vmdk
        ssh-keygen -t ed25519 -N '' -f key
        ssh-keygen -t ed25519 -N secret -a 1 -f locked
    """
    subprocess.run(["sh", "-ec", script], check=True)


def load(image, keys):
    top = 'format = 1\nprofiles = ["instant"]\nrepeats = 1\n[scenarios.app]\n'
    Path("study.toml").write_text(f'{top}image = "{image}"\n{keys}')
    return definition.load(Path("study.toml"))


@pytest.mark.parametrize(
    ("image", "keys", "firmware", "login"),
    [
        ("bios.raw", "boot = {}", "bios", "cloud-init"),
        ("both.raw", "boot = {}", "uefi", "cloud-init"),
        ("both.raw", 'command = "true"\nssh_key = "key"', "bios", "ssh"),
        ("top.qcow2", 'command = "true"\nlogin = "Credentials"', "uefi", "credentials"),
        ("both.raw", 'command = "true"\nsecure_boot = true', "secure-boot", "cloud-init"),
    ],
)
def test_the_disk_and_the_keys_choose_how_it_starts(image, keys, firmware, login):
    own = next(iter(load(image, keys).plans.values())).scenario.own_image
    assert (own.firmware, own.login.method) == (firmware, login)


@pytest.mark.parametrize(
    ("image", "keys", "message"),
    [
        ("orphan.qcow2", "", "needs the backing file .*gone.raw"),
        ("other.vmdk", "", "is in the format vmdk"),
        ("uefi.raw", 'firmware = "bios"', "has no boot code"),
        ("bios.raw", "secure_boot = true", "has no EFI system partition"),
        ("both.raw", 'secure_boot = true\nfirmware = "bios"', "must be uefi"),
        ("both.raw", 'uefi_variables = "key"', "must be a store like"),
        ("bios.raw", 'ssh_key = "key.pub"', "is not a private key"),
        ("bios.raw", 'ssh_key = "locked"', "has a passphrase"),
        ("bios.raw", 'user = "ada"', "ssh_key: missing"),
        ("bios.raw", 'user = "-oX"\nssh_key = "key"', "not the name of an account"),
        ("bios.raw", 'login = "none"', "boot.console: missing"),
        ("bios.raw", 'login = "none"\nprepare = "true"', "requires a login"),
    ],
)
def test_a_mistake_is_found_without_a_boot(image, keys, message):
    with pytest.raises(InputError, match=message):
        load(image, f"boot = {{}}\n{keys}")


def test_the_first_boot_and_a_later_one_are_two_workloads():
    cells = load("uefi.raw", "boot = {}").manifest.cells
    assert [cell.workload.parameters["boot"] for cell in cells] == ["first"] * 2 + ["later"] * 2
    cells = load("uefi.raw", 'boot = {}\nprepare = "true"').manifest.cells
    assert {cell.workload.parameters["boot"] for cell in cells} == {"later"}


def test_a_backing_file_is_a_part_of_the_study():
    before = load("top.qcow2", "boot = {}")
    assert Path("uefi.raw").absolute() in before.files
    with Path("uefi.raw").open("ab") as file:
        file.write(b"changed")
    assert not before.plans.keys() & load("top.qcow2", "boot = {}").plans.keys()

"""Boots of an image that is not ours, in each way to start it and to get in. Too long for CI."""

import json
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

from fixtures import cloud_image
from fixtures.boots import assert_adds_up, assert_agrees_with_the_logs, timed_cell
from fixtures.cli import COMMAND, study
from swtpm_timing.errors import Error
from swtpm_timing.guests import cache
from swtpm_timing.studies import store

pytestmark = [pytest.mark.vm, pytest.mark.boots]

MANUAL = Path(__file__).parents[2] / "docs/boots.md"
IMAGE = 'image = "cloud.qcow2"\n'


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    original = cloud_image.built()
    (tmp_path / "cloud.qcow2").symlink_to(original)
    monkeypatch.chdir(tmp_path)
    written = original.stat().st_mtime_ns
    yield
    assert original.stat().st_mtime_ns == written


def qemu_img(*arguments):
    subprocess.run(["qemu-img", *arguments], check=True)


def test_the_manual_leads_from_an_image_to_its_phases_on_three_chips():
    text = re.search(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    assert len(text.splitlines()) <= 10
    Path("boot.toml").write_text(text)
    shown = study("run", "boot.toml").stdout
    print(shown)
    assert re.search(r"^boot loader( +[\d,.]+ \(.*?\)){3}$", shown, re.MULTILINE)
    _stock, *timed = store.load(Path("boot.results")).finished
    assert len(timed) == 3
    for run in timed:
        assert_adds_up(run.result, run.traces["guest"])
        assert_agrees_with_the_logs(run.result)


def test_a_first_secure_boot_of_an_image_with_a_backing_file(lab, tmp_path):
    qemu_img("create", "-f", "qcow2", "-F", "qcow2", "-b", "cloud.qcow2", "top.qcow2")
    keys = """image = "top.qcow2"
        secure_boot = true
        boot = { command = "test -e /var/lib/cloud/instance/boot-finished", which = "first" }
        command = "dmesg | grep -i 'secure boot enabled' && test $SUDO_USER"
    """
    result = timed_cell(lab, tmp_path, keys)
    assert_adds_up(result, tmp_path / "guest.trace.jsonl")
    assert_agrees_with_the_logs(result)
    assert result.phases[-1].name == "main"


def test_secure_boot_trusts_only_the_keys_of_the_variable_store(lab, tmp_path):
    keys = """secure_boot = true
        uefi_variables = "/usr/share/OVMF/OVMF_VARS_4M.snakeoil.fd"
        boot.which = "first"
    """
    with pytest.raises(Error, match=r"did not boot(.|\n)*Access Denied"):
        timed_cell(lab, tmp_path, IMAGE + keys)


def test_a_raw_image_takes_a_key_as_a_credential(lab, tmp_path):
    qemu_img("convert", "-O", "raw", "cloud.qcow2", "cloud.raw")
    keys = 'image = "cloud.raw"\nlogin = "credentials"\nboot.which = "first"'
    assert_adds_up(timed_cell(lab, tmp_path, keys), tmp_path / "guest.trace.jsonl")


@pytest.mark.parametrize(("missing", "user"), [(["sudo"], "swtpm_timing"), (["sudo", "doas"], "")])
def test_an_image_without_sudo_lets_us_in(lab, tmp_path, missing, user):
    qemu_img("convert", "-O", "raw", "cloud.qcow2", "cloud.raw")
    for name in missing:
        remove = ["debugfs", "-w", "-R", f"rm /usr/bin/{name}", f"cloud.raw?offset={64 << 20}"]
        subprocess.run(remove, check=True)
    keys = f"""image = "cloud.raw"
        boot.which = "first"
        command = 'test $(id -u) = 0 && test "$DOAS_USER$SUDO_USER" = "{user}"'
    """
    assert timed_cell(lab, tmp_path, keys).phases[-1].name == "main"


def test_an_image_with_no_way_in_is_ready_by_its_console(lab, tmp_path):
    result = timed_cell(
        lab, tmp_path, IMAGE + 'login = "none"\nboot = { console = "login:", which = "later" }'
    )
    names = ["firmware and boot loader", "kernel and user space", "after ready"]
    assert_adds_up(result, tmp_path / "guest.trace.jsonl", names)
    later = {row.command for row in result.phases[1].tpm.commands}
    assert "TPM2_SelfTest" in later
    assert "TPM2_Startup" not in later


def test_a_boot_that_fails_shows_its_console(lab, tmp_path):
    qemu_img("create", "-f", "qcow2", "-F", "qcow2", "-b", "cloud.qcow2", "top.qcow2")
    subprocess.run(["qemu-io", "-c", "write -z 1M 1M", "top.qcow2"], check=True)  # the ESP
    with pytest.raises(Error, match=r"did not boot(.|\n)*console of(.|\n)*failed to load Boot"):
        timed_cell(lab, tmp_path, 'image = "top.qcow2"\nboot.which = "first"')


@pytest.fixture
def ssh_server(tmp_path):
    """This host again, through a server that lets root in with a key of the test's own."""
    home = tmp_path / "home"
    (home / ".ssh").mkdir(0o700, parents=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"], check=True)
    Path("key.pub").rename(home / ".ssh/authorized_keys")
    subprocess.run(["dropbearkey", "-t", "ed25519", "-f", "host-key"], check=True)
    others = Path("/etc/passwd").read_text().partition("\n")[2]
    Path("passwd").write_text(f"root:x:0:0::{home}:/bin/sh\n{others}")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    serve = f"dropbear -F -E -s -P $PWD/pid -r $PWD/host-key -p 127.0.0.1:{port}"
    command = ["unshare", "--mount", "sh", "-c", f"mount --bind passwd /etc/passwd && exec {serve}"]
    far = tmp_path / "far-swtpm-timing"
    far.write_text(
        f'#!/bin/sh\nPATH=$PATH:/usr/sbin {cache.VARIABLE}={cache.folder()} exec {COMMAND} "$@"\n'
    )
    far.chmod(0o755)
    with subprocess.Popen(command) as server:
        try:
            while not Path("pid").exists():
                assert server.poll() is None
                time.sleep(0.05)
            yield {
                "ansible_host": "127.0.0.1",
                "ansible_port": port,
                "ansible_user": "root",
                "ansible_ssh_args": f"-F/dev/null -i{tmp_path}/key -oIdentityAgent=none"
                f" -oStrictHostKeyChecking=no -oUserKnownHostsFile={tmp_path}/known",
                "ansible_ssh_transfer_method": "piped",
                "ansible_python_interpreter": "/usr/bin/python3",
                "swtpm_timing_command": str(far),
            }
        finally:
            server.terminate()


def test_a_far_host_runs_vms_of_such_an_image(ssh_server):
    Path("hosts.json").write_text(json.dumps({"all": {"hosts": {"rack": ssh_server}}}))
    Path("study.toml").write_text(
        f"""format = 1
        profiles = ["intel-ptt"]
        repeats = 1
        timeout_s = 900
        [scenarios.restored]
        {IMAGE}
        command = "test -d /sys/firmware/efi && echo 8 | systemd-creds encrypt -T - -"
        [scenarios.booted]
        {IMAGE}
        boot.which = "later"
        """
    )
    study("run", "study.toml", "--inventory", "hosts.json")
    finished = store.load(Path("study.results")).finished
    assert [run.outcome.host for run in finished] == ["rack"] * 4
    assert "TPM2_Create" in [row.command for row in finished[1].tpm.commands]
    assert_adds_up(finished[3].result, finished[3].traces["guest"])

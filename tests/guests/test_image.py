import shlex
import subprocess

import pytest

from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, images, machines, playbooks, steps
from swtpm_timing.messages import quiet
from swtpm_timing.scenarios import definition

pytestmark = pytest.mark.vm

GUEST_PLAYBOOK = playbooks.FOLDER / "guest.yml"


def test_the_roles_change_nothing_on_a_second_run(tmp_path):
    subprocess.run(["tar", "-xf", images.build().folder / "root.tar", "-C", tmp_path], check=True)
    tree = {"ansible_connection": "tree", "ansible_host": str(tmp_path)}
    scenario = definition.find("sealed-storage").layer().playbook
    assert playbooks.play([scenario], tree) == 1
    assert playbooks.play([GUEST_PLAYBOOK, scenario], tree) == 0


def test_over_ssh_the_roles_mend_what_is_missing_and_no_more(lab, saved_guest):
    setting = "/etc/systemd/system/tcsd.service.d/tpm-1.2-only.conf"
    with machines.restored(lab, saved_guest) as guest:
        host = {
            "ansible_host": "127.0.0.1",
            "ansible_port": guest.ssh.port,
            "ansible_user": "root",
            "ansible_ssh_args": shlex.join(guest.ssh.options),
        }
        guest.run(f"rm {setting}")
        assert playbooks.play([GUEST_PLAYBOOK], host) == 1
        assert b"ExecCondition" in guest.read(setting)


def test_the_probe_tells_a_boot_from_none():
    kernel = images.build().folder / "vmlinuz"
    assert accelerator.boots(kernel, "tcg", 300)
    assert not accelerator.boots(kernel, "tcg", 0.1)


def test_a_step_that_fails_is_named_with_its_output():
    with pytest.raises(Error, match=r"Mixing failed:\n +out of flour"):
        steps.run("Mixing", ["sh", "-c", "echo out of flour; exit 3"], quiet)

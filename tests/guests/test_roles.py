"""The playbooks, applied again to the images that they made. test_own_guest.py has a bare VM."""

import subprocess

import pytest

from swtpm_timing.errors import Error
from swtpm_timing.guests import images, playbooks
from swtpm_timing.scenarios import definition

pytestmark = pytest.mark.vm

GUEST_PLAYBOOK = playbooks.FOLDER / "guest.yml"


@pytest.fixture
def unpack(tmp_path):
    """Puts a scenario's image in tmp_path. Returns what applies playbooks to it and counts."""

    def unpack(name):
        layer = definition.find(name).layer()
        disk = images.build(layer).folder / "disk.raw"
        subprocess.run(["debugfs", "-R", "rdump / .", disk], cwd=tmp_path, check=True)
        subprocess.run(["cp", "-a", "/dev/null", "/dev/urandom", tmp_path / "dev"], check=True)
        tree = {"ansible_connection": "tree", "ansible_host": str(tmp_path)}
        return lambda *others, **more: playbooks.play([*others, layer.playbook], tree | more)

    return unpack


def test_the_playbooks_that_copy_change_only_what_is_missing(unpack):
    play = unpack("luks-unlock")
    others = [definition.find(name).layer().playbook for name in ("sealed-storage", "pcr-race")]
    assert play(GUEST_PLAYBOOK, *others) == 2
    assert play(*others) == 0


def test_trusted_boot_changes_no_other_boot(unpack, tmp_path):
    play = unpack("trusted-boot")
    assert play() == 0
    assert not (tmp_path / "etc/ima").exists()
    assert (tmp_path / "boot/measured/known-good").stat().st_mode & 0o077 == 0
    with pytest.raises(Error, match="GRUB would act on a character"):
        play(measured_boot_kernel_arguments='acpi_osi="Windows 2020"')


def test_nginx_s_site_takes_no_other_s_port(unpack, tmp_path):
    play = unpack("ssl-attestation")
    own = tmp_path / "etc/nginx/sites-enabled/shop"
    own.write_text("server { listen 18443; listen 84430; } # listen 8443;\n")
    assert play() == 0
    own.write_text("server { listen [::]:8443 ssl; }\n")
    with pytest.raises(Error, match="Port 8443 is taken by /etc/nginx/sites-enabled/shop"):
        play()


def test_voip_masks_only_a_kamailio_that_it_installed(unpack, tmp_path):
    play = unpack("voip")
    mask = tmp_path / "etc/systemd/system/kamailio.service"
    assert str(mask.readlink()) == "/dev/null"
    mask.unlink()
    enabled = mask.parent / "multi-user.target.wants/kamailio.service"
    enabled.unlink(missing_ok=True)
    enabled.symlink_to("/lib/systemd/system/kamailio.service")
    assert play() == 0


def test_over_ssh_the_roles_mend_what_is_missing_and_no_more(ansible_host):
    setting = "/etc/systemd/system/tcsd.service.d/tpm-1.2-only.conf"
    guest, host = ansible_host
    guest.run(f"rm {setting}")
    assert playbooks.play([GUEST_PLAYBOOK], host) == 1
    assert b"ExecCondition" in guest.read(setting)

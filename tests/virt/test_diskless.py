import pytest

from fixtures.virsh import succeed, virsh

pytestmark = pytest.mark.vm


@pytest.mark.parametrize("version", ["1.2", "2.0"])
def test_swtpm_setup_is_not_run_so_it_leaves_no_certificate_authority(lab, define, version):
    succeed(virsh(lab, "start", define(tpm=version, name="blank")))
    log = lab.root / "var/log/swtpm/libvirt/qemu/blank-swtpm.log"
    assert "vTPM manufacturing" not in log.read_text()

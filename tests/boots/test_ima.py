"""Who used the TPM in a boot, and boots with a single PCR bank. Too long for CI."""

import re
from pathlib import Path

import pytest

from fixtures.boots import timed_cell
from fixtures.cli import study
from swtpm_timing.studies import store

pytestmark = [pytest.mark.vm, pytest.mark.boots, pytest.mark.usefixtures("in_own_folder")]

STUDY = """
format = 1
profiles = ["infineon-slb9670"]
repeats = 5
mode = "account"
timeout_s = 900

[scenarios.service]
base = "debian-13"
kernel_arguments = "ima_policy=tcb"
boot = {}
prepare = '''
unit=/etc/systemd/system/secretive.service
printf '[Install]\\nWantedBy=multi-user.target\\n' >$unit
printf '[Service]\\nType=oneshot\\nExecStart=true\\n' >>$unit
echo LoadCredentialEncrypted=one:/etc/one >>$unit
echo secret | systemd-creds encrypt --with-key=tpm2 --tpm2-pcrs= --name=one - /etc/one
systemctl enable secretive.service
'''
"""


def test_ima_has_a_row_of_its_own_and_each_unit_the_same_commands_in_every_boot():
    Path("study.toml").write_text(STUDY)
    shown = " ".join(study("run", "study.toml", "--jobs", "2").stdout.split())
    assert re.search(r"IMA measures \d+ files .* Most are in /usr/lib", shown)
    assert re.search(r"a real machine would be ready [\d.]+ to [\d.]+ s later", shown)
    seen = set()
    for run in (one for one in store.load(Path("study.results")).finished if one.cell.profile):
        units = [unit for phase in run.result.phases for unit in phase.units]
        extends = sum(unit.tpm.count for unit in units if unit.name == "IMA")
        assert extends == run.result.metrics["ima_log_entries"]
        seen.add(tuple((one.name, one.tpm.count) for one in units if one.name not in ("IMA", None)))
    (units,) = seen
    assert [name for name, _ in units] == ["secretive.service"]


@pytest.mark.parametrize("bank", ["sha1", "sha256"])
def test_linux_boots_with_one_bank_and_its_log_replays(lab, tmp_path, bank):
    script = f"""
        cd /sys/class/tpm/tpm0; test "$(echo pcr-*)" = pcr-{bank}
        tpm2_eventlog /sys/kernel/security/tpm0/binary_bios_measurements |
            sed -n '/^pcrs:/,$p' >/tmp/log
        for n in 0 1 2 3 4 5 6 7; do grep -i "$n *: 0x$(cat pcr-{bank}/$n)" /tmp/log; done
    """
    keys = f"boot = {{ which = 'first' }}\ncommand = '''set -e{script}'''"
    result = timed_cell(lab, tmp_path, keys, f'mode = "account"\npcr_banks = "{bank}"')
    assert result.metrics["extends_before_the_kernel"] == result.metrics["event_log_extends"]

"""The LUKS boot on three chips, and a gate on a boot. Too long for CI."""

import json
from pathlib import Path

import pytest

from fixtures.boots import assert_adds_up, assert_agrees_with_the_logs
from fixtures.cli import study
from swtpm_timing import traces

pytestmark = [pytest.mark.vm, pytest.mark.boots]

CREDENTIALS = """
format = 1
profiles = ["infineon-slb9670"]
repeats = 1
mode = "account"
timeout_s = 900

[scenarios.service]
base = "debian-13"
boot = {{}}
prepare = '''
unit=/etc/systemd/system/secretive.service
printf '[Install]\\nWantedBy=multi-user.target\\n' >$unit
printf '[Service]\\nType=oneshot\\nExecStart=true\\n' >>$unit
for name in {names}; do
    echo secret | systemd-creds encrypt --with-key=tpm2 --tpm2-pcrs= --name=$name - /etc/$name
    echo LoadCredentialEncrypted=$name:/etc/$name >>$unit
done
systemctl enable secretive.service
'''

[[budgets]]
unit = "secretive.service"
command = "TPM2_Unseal"
max_count = 1
"""


@pytest.mark.parametrize("chip", ["infineon-slb9670", "nuvoton-npct75x", "intel-ptt"])
def test_the_tpm_unlocks_the_root_unless_the_command_line_changed(run_scenario, chip, tmp_path):
    tamper = chip == "intel-ptt"
    result = run_scenario("luks-boot", chip, "2.0", {"tamper": tamper}, keep=tmp_path, persona=True)
    (tmp_path / "result.json").write_text(json.dumps(result.as_json()))
    assert_adds_up(result, tmp_path / "guest.trace.jsonl")
    assert_agrees_with_the_logs(result)
    (unlock,) = (
        unit
        for unit in result.phase("initrd").units
        if "TPM2_Unseal" in [row.command for row in unit.tpm.commands]
    )
    assert unlock.may_be("systemd-cryptsetup@root.service")
    early = "systemd-tpm2-setup-early.service"  # It starts before journald does.
    assert any(unit.may_be(early) for unit in result.phase("user space").units)
    if tamper:
        attack = result.phase("changed-command-line")
        assert attack.refusal == "the root stayed locked"
        records = list(traces.read(tmp_path / "guest.trace.jsonl"))[attack.seqs["guest"][0] - 1 :]
        succeeded = {record.command for record in records if not record.rc}
        assert "TPM2_PolicyPCR" in succeeded
        assert "TPM2_Unseal" not in succeeded


def test_one_more_credential_fails_the_gate_which_names_the_phase(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, names, status in (("old", "one", 0), ("new", "one two", 1)):
        Path("study.toml").write_text(CREDENTIALS.format(names=names))
        said = study("run", "study.toml", "-o", folder, status=status)
    assert "TPM2_Unseal in secretive.service: 2, over the budget of 1" in said.stderr
    compared = study("compare", "old", "new", status=1)
    print(compared.stdout)
    assert "in the phase user space (secretive.service): +" in compared.stderr

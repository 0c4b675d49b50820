import re

import pytest

from swtpm_timing.options import Options

pytestmark = pytest.mark.vm


def count(phase, command):
    return sum(row.count for row in phase.tpm.commands if row.command == command)


@pytest.mark.parametrize(
    ("profile", "prefix", "extend", "baseline"),
    [
        ("infineon-1.2", "TPM", "TPM_Extend", False),  # a boot without a TPM has no version
        ("infineon-slb9670-7.85", "TPM2", "TPM2_PCR_Extend", True),
    ],
)
def test_a_good_boot_is_accepted_and_each_change_is_named(
    run_scenario, profile, prefix, extend, baseline
):
    options = Options(mode="account")
    result = run_scenario("trusted-boot", profile, None, {"baseline": baseline}, options)

    boot = result.phase("measured-boot")
    assert boot.seqs["guest"][0] == 1
    assert count(boot, f"{prefix}_Startup") == 1
    assert count(boot, extend) > 80
    assert result.metrics["replayed_ima_files"] > 60
    assert count(result.phase("attest"), f"{prefix}_Quote") >= 1
    if baseline:
        assert result.phase("boot-without-tpm").tpm.count == 0
    refusals = {phase.name: phase.refusal for phase in result.phases if phase.kind == "attack"}
    assert re.fullmatch(
        r"changed kernel, changed initrd, changed /\S+/dummy\.ko, changed /usr/bin/ip",
        refusals.pop("tampered-boot"),
    )
    assert refusals == {
        "doctored-event-log": "the event log does not replay to the quoted PCR 9",
        "doctored-ima-log": "the IMA log does not replay to the quoted PCR 10",
        "replayed-quote": "the quote is not fresh",
    }

import pytest

from swtpm_timing import traces
from swtpm_timing.options import Options

pytestmark = pytest.mark.vm

TPM_RC_POLICY_FAIL_IN_SESSION_1 = 0x99D
TOOLS = ("clevis-rsa", "clevis-ecc", "systemd-ecc")


@pytest.fixture(scope="module")
def commands(run_scenario, tmp_path_factory):
    """Finds the records of one command in one phase of a run."""
    logs = tmp_path_factory.mktemp("luks-unlock")
    options = Options(mode="account", variance="mean")
    result = run_scenario("luks-unlock", "infineon-slb9670-7.85", options=options, keep=logs)
    assert result.phase("key-file").tpm.count == 0
    records = list(traces.read(logs / "guest.trace.jsonl"))

    def find(phase, command):
        seqs = range(*result.phase(phase).seqs["guest"])
        return [one for one in records if one.seq in seqs and one.command == command]

    return find


@pytest.mark.parametrize("tool", TOOLS)
def test_each_unlock_derives_a_primary_key_of_the_kind_named_and_unseals(commands, tool):
    (primary,) = commands(f"unlock-{tool}", "TPM2_CreatePrimary")
    assert ("rsa" in primary.variant) == tool.endswith("rsa")
    assert [one.rc for one in commands(f"unlock-{tool}", "TPM2_Unseal")] == [0]


def test_the_rsa_primary_key_is_the_slower(commands):
    (rsa,), (ecc,) = (commands(f"unlock-{tool}", "TPM2_CreatePrimary") for tool in TOOLS[:2])
    assert rsa.charged_ms > ecc.charged_ms > 0


@pytest.mark.parametrize("tool", TOOLS[:2])
def test_the_tpm_refuses_clevis_after_a_pcr_changed(commands, tool):
    unseals = commands(f"changed-pcr-{tool}", "TPM2_Unseal")
    assert [one.rc for one in unseals] == [TPM_RC_POLICY_FAIL_IN_SESSION_1]


def test_systemd_gives_up_on_seeing_the_policy_digest(commands):
    assert commands("changed-pcr-systemd-ecc", "TPM2_PolicyGetDigest")
    assert not commands("changed-pcr-systemd-ecc", "TPM2_Unseal")

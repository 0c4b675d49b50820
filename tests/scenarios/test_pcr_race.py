import pytest

from swtpm_timing import traces

pytestmark = pytest.mark.vm

TPM_RC_PCR_CHANGED = 0x128
TPM_RC_POLICY_FAIL_IN_SESSION_1 = 0x99D


def test_the_counts_are_those_of_the_tpms_own_refusals(run_scenario, tmp_path):
    """Who wins a race is chance. What must hold is that the tools' words agree with the trace."""
    parameters = {"rounds": 2, "extends_per_second": 1}
    result = run_scenario("pcr-race", "infineon-slb9670-7.85", None, parameters, keep=tmp_path)
    records = list(traces.read(tmp_path / "guest.trace.jsonl"))
    metrics = result.metrics

    def codes(phase, command):
        seqs = range(*result.phase(phase).seqs["guest"])
        return [one.rc for one in records if one.seq in seqs and one.command == command]

    assert result.phase("plain-file").tpm.count == 0
    assert codes("ima-at-rest", "TPM2_Unseal") == [0, 0]
    assert codes("ima-at-rest", "TPM2_PCR_Extend") == []
    for tool in ("systemd-creds", "tpm2-unseal", "tpm2-quote"):
        name = tool.replace("-", "_")
        assert metrics[f"{name}_ima_extends"] == len(codes(tool, "TPM2_PCR_Extend")) > 0
        assert metrics[f"{name}_window_ms"] >= metrics[f"{name}_window_charged_ms"] > 0
        if tool != "tpm2-quote":
            failures, unseals = metrics[f"{name}_failures"], codes(tool, "TPM2_Unseal")
            assert unseals.count(0) == 2 - failures
            assert unseals.count(TPM_RC_PCR_CHANGED) == failures + metrics[f"{name}_retries"]

    assert codes("forced-systemd-creds", "TPM2_Unseal") == [TPM_RC_PCR_CHANGED, 0]
    assert codes("forced-tpm2-unseal", "TPM2_Unseal") == [TPM_RC_PCR_CHANGED]
    assert result.phase("forced-tpm2-quote").tpm.faulted == 1
    assert codes("changed-pcr-7-tpm2-unseal", "TPM2_Unseal") == [TPM_RC_POLICY_FAIL_IN_SESSION_1]
    assert 0 not in codes("changed-pcr-7-systemd-creds", "TPM2_Unseal")

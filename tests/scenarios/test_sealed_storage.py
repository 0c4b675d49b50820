import pytest

from swtpm_timing import traces
from swtpm_timing.options import Options

pytestmark = pytest.mark.vm

TPM_WRONGPCRVAL = 0x18
TPM_RC_POLICY_FAIL_IN_SESSION_1 = 0x99D


def counts(phase):
    return {row.command: row.count for row in phase.tpm.commands}


@pytest.mark.parametrize(
    ("version", "seal", "unseal", "refusal"),
    [
        ("1.2", "TPM_Seal", "TPM_Unseal", TPM_WRONGPCRVAL),
        ("2.0", "TPM2_Create", "TPM2_Unseal", TPM_RC_POLICY_FAIL_IN_SESSION_1),
    ],
)
def test_the_tpm_itself_refuses_a_changed_program(
    run_scenario, tmp_path, version, seal, unseal, refusal
):
    result = run_scenario("sealed-storage", "instant", version, keep=tmp_path)

    assert counts(result.phase("plain-file")) == {}
    assert counts(result.phase("seal"))[seal] == 4
    assert unseal not in counts(result.phase("seal"))
    assert counts(result.phase("unseal"))[unseal] == 4
    records = list(traces.read(tmp_path / "guest.trace.jsonl"))
    attack = range(*result.phase("changed-program").seqs["guest"])
    assert [one.rc for one in records if one.seq in attack and one.command == unseal] == [refusal]
    assert sum(phase.tpm.count for phase in result.phases) == len(records)


def test_two_runs_are_charged_alike(run_scenario):
    request = ("sealed-storage", "infineon-1.2", None, {"bytes": 145}, Options(7, mode="account"))
    first, second = (run_scenario(*request) for _ in range(2))
    assert counts(first.phase("seal"))["TPM_Seal"] == 2
    assert first.tpm.charged_ms == second.tpm.charged_ms > 0

import pytest

from swtpm_timing import traces
from swtpm_timing.options import Options

pytestmark = pytest.mark.vm

CHANGED = "403 PCR 23 differs from its known-good value"
REFUSALS = {
    "unattested-register": "403 alice has no AIK certificate",
    "unattested-invite": "403 the caller is not registered",
    "wrong-session-key": "0 frames of audio arrived",
    "unknown-tpm": "the EK certificate is from an unknown TPM",
    "borrowed-ek": "the AIK is not in the EK's TPM",
    "unknown-aik": "403 the AIK certificate is not from the privacy CA",
    "replayed-quote": "403 the quote is not fresh",
    "changed-caller": CHANGED,
    "changed-callee": CHANGED,
    "changed-client": CHANGED,
}
# What each phone's TPM does once in a phase, on TPM 1.2 and on TPM 2.0.
WORK = [
    ("enrol", "TPM_ActivateIdentity", "TPM2_ActivateCredential"),
    ("create-key", "TPM_CreateWrapKey", "TPM2_Create"),
    ("register", "TPM_Quote", "TPM2_Quote"),
    ("attest-call", "TPM_Extend", "TPM2_PCR_Extend"),
    ("attest-call", "TPM_Quote", "TPM2_Quote"),
    ("session-key", "TPM_CertifyKey", "TPM2_Certify"),
    ("session-key", "TPM_UnBind", "TPM2_RSA_Decrypt"),
]


@pytest.mark.parametrize(
    ("profile", "protection", "algorithms"),
    [
        ("infineon-1.2", "encrypted", "cbc(aes)"),
        ("infineon-slb9670-7.85", "encrypted-and-hashed", "hmac(sha1) cbc(aes)"),
    ],
)
def test_only_attested_phones_get_a_call(run_scenario, tmp_path, profile, protection, algorithms):
    parameters = {"seconds": 1, "protection": protection}
    result = run_scenario("voip", profile, None, parameters, Options(mode="account"), keep=tmp_path)

    assert {one.name: one.refusal for one in result.phases if one.kind == "attack"} == REFUSALS
    assert result.metrics["esp_algorithms"] == algorithms
    assert result.metrics["esp_packets"] >= result.metrics["frames_heard"] >= 25
    assert result.phase("call").elapsed_ms >= 1000
    for phase in ("plain-register", "plain-call", "call", "replayed-quote"):
        assert result.phase(phase).tpm.count == 0
    assert set(result.phase("call").seqs) == {"alice", "bob"}  # the server's TPM is not traced

    for user in ("alice", "bob"):
        records = list(traces.read(tmp_path / f"{user}.trace.jsonl"))
        for phase, *commands in WORK:
            seqs = range(*result.phase(phase).seqs[user])
            done = [one for one in records if one.seq in seqs and one.command in commands]
            assert [one.charged_ms > 0 for one in done if one.rc == 0] == [True], (user, commands)

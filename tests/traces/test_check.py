"""`trace check`: which chips would have refused a run."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.cli import cli
from fixtures.tpms import tpm2_tools
from preload.test_persona import REFUSED, latest, primary, request, started
from swtpm_timing import profiles, traces
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import code_of
from swtpm_timing.tpm.tpm2 import (
    EMPTY,
    EMPTY_PASSWORD,
    NO_TICKET,
    NULL,
    OWNER,
    SHA256,
    Code,
    Tpm2,
    algorithm,
    creation,
    ordinary,
    sized,
    storage,
)
from swtpm_timing.tpm.wire import frame, u16, u32
from swtpm_timing.traces.checking import needs_of

LACKS_P384, HAS_P384 = "infineon-slb9670-7.85", "nuvoton-npct75x-7.2.2.0"
EVICT_CONTROL, PERSISTENT = 0x120, 0x81000000


@pytest.fixture
def record(tmp_path):
    def make(*keys):
        with swtpm.started("2.0", profiles.find("instant")) as running:
            tpm = Tpm2(running.connection)
            tpm.call(
                Code.TestParms,
                algorithm("SYMCIPHER") + algorithm("CAMELLIA") + u16(128) + algorithm("CFB"),
            )
            for key in keys:
                tpm.flush(tpm.create_primary(storage(key)))
            traces.copy(running.trace.path, copy := tmp_path / f"{len(keys)}.jsonl")
            return copy

    return make


def check(*arguments, status=0):
    printed = json.loads(cli("trace", "check", "--json", *arguments, status=status).stdout)
    return {one["profile"]: one for one in printed}


def test_each_chip_refuses_works_or_is_unknown(record):
    trace = record("ECC-NIST_P256", "ECC-NIST_P384", "ECC-NIST_P384")
    found = check(trace, "--all")
    assert [found[name]["works"] for name in (LACKS_P384, HAS_P384, "nations-z32h330")] == [
        False,
        True,
        None,
    ]
    assert "infineon-1.2" not in found
    assert found[LACKS_P384]["refused"] == [
        {
            "command": "TPM2_CreatePrimary",
            "kind": "curves",
            "name": "p384",
            "reason": "the chip lacks the curve p384",
            "count": 2,
            "trace": str(trace),
            "seq": 5,
        }
    ]
    assert check(trace, "--profile", HAS_P384)[HAS_P384]["works"]
    text = cli("trace", "check", trace, "--profile", LACKS_P384, status=1).stdout
    assert "p384" in text
    assert "--no-persona" in text


def test_a_size_that_no_run_tried_is_unknown(record):
    found = check(record("RSA-3072"))
    assert (found["intel-ptt-11.8"]["works"], found[LACKS_P384]["works"]) == (None, False)
    assert [one["name"] for one in found["intel-ptt-11.8"]["unknown"]] == ["rsa3072"]


def test_a_folder_is_checked_as_a_whole(record, tmp_path):
    assert check(record("ECC-NIST_P256"), "--profile", LACKS_P384)[LACKS_P384]["works"]
    record("ECC-NIST_P256", "ECC-NIST_P384")
    assert not check(tmp_path, "--profile", LACKS_P384, status=1)[LACKS_P384]["works"]


def test_a_trace_that_lacks_evidence_never_works(record):
    trace = record("ECC-NIST_P384")
    header, *lines, end = trace.read_text().splitlines()
    older = [
        json.dumps({k: v for k, v in json.loads(line).items() if k != "needs"}) for line in lines
    ]
    for text, doubt in [
        (f"{header}\n", "no command"),
        ("\n".join([header, *lines])[:-9], "ends before"),
        ("\n".join([header, *older, end]), "did not record"),
    ]:
        trace.write_text(text)
        found = check(trace, "--profile", HAS_P384)[HAS_P384]
        assert (found["works"], doubt in found["doubts"][0]) == (None, True)
    assert (
        check(trace, "--profile", LACKS_P384, status=1)[LACKS_P384]["refused"][0]["name"] == "p384"
    )


def test_a_tpm12_is_refused_as_a_question():
    with swtpm.started("1.2", profiles.find("instant")) as running:
        assert "TPM 2.0" in cli("trace", "check", running.trace.path, status=2).stderr


def test_a_probe_that_every_tpm_2_refuses_counts_against_none(tmp_path):
    with swtpm.started("2.0", profiles.find("instant")) as running:
        assert code_of(running.connection.transmit(frame(0xC1, 0xF1)))  # OVMF's TPM_GetTicks
        assert check(running.trace.path, "--profile", HAS_P384)[HAS_P384]["works"]


def owners_key(tpm, template, handle):
    parameters = creation(template) + EMPTY + u32(0)
    with tpm.flushing(
        tpm.call(Code.CreatePrimary, parameters, authorized=[OWNER]).number(4)
    ) as key:
        tpm.call(EVICT_CONTROL, u32(handle), authorized=[OWNER], handles=[key])


def test_rsa_without_padding_works_where_it_worked_under_the_persona():
    with started(HAS_P384) as tpm:
        (tpm.folder / "message").write_text("hi")
        tpm2_tools(
            tpm,
            "createprimary -G rsa2048 -a decrypt|fixedtpm|fixedparent|sensitivedataorigin"
            "|userwithauth -c key",
            "rsaencrypt -c key -s null -o secret message",
            "rsadecrypt -c key -s null secret",
        )
        assert check(tpm.trace.path, "--profile", HAS_P384)[HAS_P384]["works"]


def test_more_persistent_keys_than_the_chip_holds_never_works():
    with started("instant", persona=False) as running:
        for number in range(20):
            owners_key(Tpm2(running.connection), storage("ECC-NIST_P256"), PERSISTENT + number)
        found = check(running.trace.path)["amd-ftpm-3.87"]
    assert found["works"] is False
    assert "persistent_keys is 7" in found["refused"][0]["reason"]


KEYS = ("RSA-1024", "RSA-2048", "ECC-NIST_P256", "ECC-NIST_P384", "AES-256", "HMAC-SHA384")


def uses(key):
    """Yield requests that use a key. Each succeeds with some of `KEYS`."""

    def with_password(code, parameters):
        return request(code, parameters, [key], EMPTY_PASSWORD)

    for scheme in (NULL, algorithm("RSAES"), algorithm("OAEP") + SHA256):
        yield request(Code.RSA_Encrypt, sized(b"hi") + scheme + EMPTY, [key])
    yield with_password(Code.RSA_Decrypt, sized(bytes(255) + b"\2") + NULL + EMPTY)
    for scheme in ("RSASSA", "RSAPSS", "ECDSA", "ECSCHNORR", "SM2"):
        yield with_password(Code.Sign, sized(bytes(32)) + algorithm(scheme) + SHA256 + NO_TICKET)
    yield request(Code.ECDH_KeyGen, b"", [key])
    yield with_password(Code.HMAC, sized(b"hi") + NULL)
    block = sized(bytes(16))
    yield with_password(Code.EncryptDecrypt2, block + b"\0" + algorithm("CFB") + block)


WORKING = [one for number in range(len(KEYS)) for one in uses(PERSISTENT + number)]
SAMPLES = [
    *WORKING,
    *(command for command, _, _ in REFUSED.values()),
    *(primary(ordinary(key)) for key in KEYS if "RSA" not in key),
]


@pytest.fixture(scope="module")
def state_with_keys():
    with swtpm.started("2.0") as stock:
        for number, key in enumerate(KEYS):
            owners_key(Tpm2(stock.connection), ordinary(key), PERSISTENT + number)
        yield stock.state


@pytest.mark.parametrize("name", [LACKS_P384, HAS_P384, "intel-ptt-11.8", "stmicro-st33-73.64"])
def test_it_agrees_with_the_persona_on_every_command(state_with_keys, name):
    persona, outcomes = profiles.find(name).persona, set()

    def compare(command):
        running.connection.transmit(command)
        record, tpm = latest(running), Tpm2(running.connection)
        for handle in tpm.handles(0x80000000) + tpm.handles(0x02000000):
            tpm.flush(handle)
        unmet = {need.name for need in needs_of(record) if need.is_met(persona) is False}
        if record.command != "TPM2_TestParms":
            assert record.refused in unmet if unmet else record.refused is None
        outcomes.add("refused" if record.refused else record.rc)

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 90), st.integers(0, 0x44))))
    def damaged(sample, changes):
        command = bytearray(sample)
        for place, value in changes[:2]:
            if place < len(command) and place not in range(2, 6):  # swtpm reads by the length
                command[place] = value
        compare(bytes(command))

    with started(name, state=state_with_keys) as running:
        for sample in SAMPLES * 2:  # a key's first use gets TPM_RC_RETRY
            compare(sample)
        damaged()
    assert {"refused", 0} <= outcomes

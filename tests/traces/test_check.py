"""`trace check`: which chips would have refused a run."""

import json
import shutil
from pathlib import Path

import pytest

from fixtures.cli import cli
from interfaces.printed import assert_fields
from swtpm_timing import profiles
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import code_of
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.tpm2_templates import algorithm, storage
from swtpm_timing.tpm.wire import frame, u16

LACKS_P384, HAS_P384 = "infineon-slb9670", "nuvoton-npct75x"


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
            return Path(shutil.copy(running.trace.path, tmp_path / f"{len(keys)}.jsonl"))

    return make


def check(*arguments, status=0):
    printed = json.loads(cli("trace", "check", "--json", *arguments, status=status).stdout)
    return {one["profile"]: one for one in printed}


def test_each_chip_refuses_works_or_is_unknown(record):
    trace = record("ECC-NIST_P256", "ECC-NIST_P384", "ECC-NIST_P384")
    found = check(trace, "--all")
    assert [found[name]["works"] for name in (LACKS_P384, HAS_P384, "infineon-slb9672")] == [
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
    assert "lacks the curve p384" in text
    assert "--persona" in text


def test_a_size_that_no_run_tried_is_unknown(record):
    found = check(record("RSA-3072"))
    assert (found["intel-ptt-11.8"]["works"], found[LACKS_P384]["works"]) == (None, False)
    assert [one["name"] for one in found["intel-ptt-11.8"]["unknown"]] == ["rsa3072"]
    assert_fields("trace check", list(found.values()))


def test_a_folder_is_checked_as_a_whole(record, tmp_path):
    assert check(record("ECC-NIST_P256"), "--profile", LACKS_P384)[LACKS_P384]["works"]
    record("ECC-NIST_P256", "ECC-NIST_P384")
    assert not check(tmp_path, "--profile", LACKS_P384, status=1)[LACKS_P384]["works"]


def test_a_trace_that_lacks_evidence_never_works(record):
    trace = record("ECC-NIST_P384")
    header, *lines = trace.read_text().splitlines()
    older = [
        json.dumps({k: v for k, v in json.loads(line).items() if k != "needs"}) for line in lines
    ]
    for text, doubt in [
        (f"{header}\n", "no command"),
        ("\n".join([header, *lines])[:-9], "ends before"),
        ("\n".join([header, *older]), "did not record"),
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

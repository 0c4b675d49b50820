"""A finding names the largest cost, and following it saves what it said."""

import re
from pathlib import Path

import pytest

from fixtures.cli import cli
from swtpm_timing import profiles, traces
from swtpm_timing.traces import savings
from swtpm_timing.traces.patterns import Patterns

SESSION_MEMORY = 0x903
CHIP = "infineon-slb9670"
DISK_KEY = (Path(__file__).parents[2] / "examples/disk-key/disk-key.sh").read_text()
CREDENTIALS = """
    echo word | systemd-creds encrypt --with-key=tpm2 --name=c - c.cred
    for _ in $(seq 3); do systemd-creds decrypt --name=c c.cred -; done
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns a script's charge, its findings and what `exec` printed."""
    monkeypatch.chdir(tmp_path)

    def run(script):
        flags = ("--profile", CHIP, "--mode", "account", "--variance", "mean", "--trace", "trace")
        done = cli("exec", "--tpm", *flags, "--", "sh", "-ec", script)
        patterns = Patterns()
        patterns.add(traces.read("trace"), "tpm", "")
        found = savings.savings(patterns, CHIP, savings.price_on(profiles.find(CHIP)))
        return traces.summarize(traces.read("trace")).charged_ms, found, done.stderr

    return run


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (
            "rsa-key",
            f"ALGORITHM=rsa2048 UNLOCKS=2\n{DISK_KEY}",
            f"ALGORITHM=ecc256 UNLOCKS=2\n{DISK_KEY}",
        ),
        (
            "swapping",
            CREDENTIALS,
            CREDENTIALS.replace("systemd-creds", "bare systemd-creds").replace(
                "echo word",
                'bare() { SYSTEMD_TPM2_DEVICE=device:/dev/tpm0 "$@";'
                " tpm2_flushcontext -T device:/dev/tpm0 -l; }; echo word",
            ),
        ),
        (
            "hashing",
            "head -c 20000 /dev/zero >data; tpm2_hash -o digest data",
            "head -c 20000 /dev/zero >data; sha256sum data; tpm2_getrandom 1 >/dev/null",
        ),
    ],
    ids=["disk key", "credentials", "hashing"],
)
def test_following_the_first_finding_saves_what_it_said(run, kind, before, after):
    before_ms, (first, *_), printed = run(before)
    assert first.kind == kind
    assert " ".join(printed.split()).endswith(first.text)
    assert before_ms - run(after)[0] == pytest.approx(first.saving_ms, rel=0.25)


def test_the_advice_to_open_tpm0_asks_for_the_flushes_that_systemd_creds_leaves_out(run):
    _, (first, *_), _ = run(CREDENTIALS)
    assert "flushes all that it loads" in first.advice
    run("""
        export SYSTEMD_TPM2_DEVICE=device:/dev/tpm0
        echo word | systemd-creds encrypt --with-key=tpm2 --name=c - c.cred
        for _ in 1 2 3 4; do systemd-creds decrypt --name=c c.cred - || break; done
    """)
    assert SESSION_MEMORY in [one.rc for one in traces.read("trace")]


def test_each_pattern_is_found_and_the_largest_comes_first(run):
    script = """
        tpm2_createprimary -Q -G rsa -c parent; echo word | tpm2_create -Q -C parent -i - -u u -r r
        tpm2_create -Q -C parent -G aes128 -c aes; head -c 16000 /dev/zero >data
        tpm2_encryptdecrypt -c aes -G cfb -o out data
        for _ in $(seq 8); do
            tpm2_load -Q -C parent -u u -r r -c key
            tpm2_startauthsession --hmac-session -c parent -S session; tpm2_flushcontext session
        done
    """
    _, found, _ = run(script)
    assert {one.kind for one in found} >= {
        "swapping",
        "encryption",
        "repeated-load",
        "sessions",
        "rsa-salt",
    }
    assert [one.saving_ms for one in found] == sorted(
        (one.saving_ms for one in found), reverse=True
    )
    _, found, _ = run("for _ in $(seq 30); do tpm2_getrandom 32; done >/dev/null")
    assert {one.kind for one in found} == {"random", "capabilities"}


def test_without_a_finding_the_commands_that_cost_most_are_named(run):
    _, found, printed = run("tpm2_createprimary -T device:/dev/tpm0 -Q -G ecc -c saved")
    assert found == []
    assert re.search(r"Most of the time on \S+, \d+%, goes to TPM2_CreatePrimary\.$", printed)

"""A finding names the largest cost, and following it saves what it said."""

import re
import sys
from pathlib import Path

import pytest

from fixtures.cli import cli
from swtpm_timing import profiles, traces
from swtpm_timing.traces import savings
from swtpm_timing.traces.patterns import Patterns
from swtpm_timing.traces.repricing import PricedChip

SESSION_MEMORY = 0x903
CHIP = "infineon-slb9670"
DISK_KEY = (Path(__file__).parents[2] / "examples/disk-key/disk-key.sh").read_text()
CREDENTIALS = """
    echo word | systemd-creds encrypt --with-key=tpm2 --name=c - c.cred
    for _ in $(seq 3); do systemd-creds decrypt --name=c c.cred -; done
"""
PRIMARY = "tpm2_createprimary -Q -G ecc -c p"
SEALED = f"{PRIMARY}; echo word | tpm2_create -Q -C p -i - -u u -r r; "
LOAD = "tpm2_load -Q -C p -u u -r r -c k"
UNSEAL = "tpm2_unseal -c k -o key"
DATA = "head -c 32000 /dev/zero >data;"
AES = f"{DATA} {SEALED} {LOAD}; tpm2_create -Q -C p -G aes128 -c aes;"
SALTED = """
    tpm2_createprimary -Q -G rsa -c rsa; tpm2_createprimary -Q -G ecc -c ecc
    tpm2_evictcontrol -Q -c {} 0x81000001
    for _ in $(seq 20); do
        tpm2_startauthsession --hmac-session --tpmkey-context 0x81000001 -S s; tpm2_flushcontext s
    done
"""
# One process, for what no program of tpm2-tools does.
IN_ONE = f"""{sys.executable} -c '
from swtpm_timing.tpm.device import open_device
from swtpm_timing.tpm.tpm2 import *
from pathlib import Path
tpm = Tpm2(open_device(Path("/dev/tpmrm0")))
{{}}'
"""
ASK = "tpm.properties(0x100, 50)\n"
FIRMWARE = "tpm.call(0x143, bytes(1))\n"  # TPM2_SelfTest
POLICY_SESSION = f"40000007 40000007 0010 {'11' * 16} 0000 01 0010 000b"
START = f's = tpm.call(0x176, bytes.fromhex("{POLICY_SESSION}")).take(4)\n'
USE = "tpm.call(0x189, s)\n"  # TPM2_PolicyGetDigest
END = "tpm.call(0x165, s)\n"


def often(script, times):
    return f"for _ in $(seq {times}); do {script}; done"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns a script's charge, its findings and what `exec` printed."""
    monkeypatch.chdir(tmp_path)

    def run(script, *more):
        flags = ("--profile", CHIP, "--mode", "account", "--variance", "mean", "--trace", "trace")
        done = cli("exec", "--tpm", *flags, *more, "--", "sh", "-ec", script)
        patterns = Patterns()
        patterns.add(traces.read("trace"), "tpm", "")
        found = savings.savings(patterns, PricedChip(profiles.find(CHIP), 1))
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
        ("repeated-primary", f"{PRIMARY}; " * 4, PRIMARY),
        ("repeated-load", SEALED + f"{LOAD}; " * 6, SEALED + LOAD),
        ("rsa-salt", SALTED.format("rsa"), SALTED.format("ecc")),
        ("random", f"{PRIMARY}; {often('tpm2_getrandom -o random 32', 30)}", PRIMARY),
        ("encryption", f"{AES} tpm2_encryptdecrypt -c aes -G cfb -o out data", f"{AES} {UNSEAL}"),
        ("capabilities", IN_ONE.format(ASK * 60), IN_ONE.format(ASK)),
        (
            "sessions",
            IN_ONE.format((START + USE + END) * 12),
            IN_ONE.format(START + USE * 12 + END),
        ),
    ],
    ids=lambda value: value[:16],
)
def test_following_a_finding_saves_what_it_said(run, kind, before, after):
    before_ms, found, printed = run(before, "--no-persona")
    (finding,) = [one for one in found if one.kind == kind]
    assert found[0].text.removesuffix(".") in " ".join(printed.split())
    assert before_ms - run(after, "--no-persona")[0] == pytest.approx(finding.saving_ms, rel=0.25)


@pytest.mark.parametrize(
    ("kind", "script"),
    [
        (
            "sessions",
            f"tpm2_nvdefine -Q 1 -s 8; echo a | tpm2_nvwrite 1 -i -; {often('tpm2_nvread 1', 10)}",
        ),
        ("capabilities", often("tpm2_getcap properties-fixed", 30)),
        ("capabilities", IN_ONE.format(FIRMWARE + ASK * 60)),
        (
            "hashing",
            f"{DATA} {PRIMARY}; tpm2_create -Q -C p -G hmac -c k; tpm2_hmac -c k -o out data",
        ),
        (
            "hashing",
            f"{DATA} tpm2_createek -c e -G ecc; tpm2_createak -C e -c a -G ecc -s ecdsa;"
            " tpm2_sign -c a -o s data",
        ),
        (
            "rsa-key",
            f"{PRIMARY}; tpm2_create -Q -C p -G rsa -c k; echo a | tpm2_rsaencrypt -c k -o c;"
            " tpm2_rsadecrypt -c k c",
        ),
        ("rsa-salt", SALTED.format("ecc")),
        ("repeated-primary", "; ".join(f"{PRIMARY} -C {hierarchy}" for hierarchy in "oen")),
        ("repeated-load", often(SEALED + LOAD, 6)),
        ("random", often("tpm2_pcrreset 16", 30)),
        ("encryption", f"{AES} head -c 16 data | tpm2_encryptdecrypt -c aes -G cfb -o out"),
        ("swapping", f"export TPM2TOOLS_TCTI=device:/dev/tpm0; {PRIMARY}; tpm2_readpublic -c p"),
    ],
    ids=lambda value: value[:16],
)
def test_a_finding_that_could_not_be_followed_is_withheld(run, kind, script):
    assert kind not in [one.kind for one in run(f"({script}) >/dev/null", "--no-persona")[1]]


def test_each_key_that_is_made_again_is_named(run):
    _, found, _ = run(often(f"{PRIMARY}; {PRIMARY} -C e; {PRIMARY} -C n", 2))
    (text,) = [one.text for one in found if one.kind == "repeated-primary"]
    assert len(set(re.findall(r"the p256 storage key \(no\. \d+\)", text))) == 3
    assert "3 times in all" in text


def test_the_advice_to_open_tpm0_asks_for_the_flushes_that_systemd_creds_leaves_out(run):
    _, (first, *_), _ = run(CREDENTIALS)
    assert "flushes all that it loads" in first.advice
    run("""
        export SYSTEMD_TPM2_DEVICE=device:/dev/tpm0
        echo word | systemd-creds encrypt --with-key=tpm2 --name=c - c.cred
        for _ in 1 2 3 4; do systemd-creds decrypt --name=c c.cred - || break; done
    """)
    assert SESSION_MEMORY in [one.rc for one in traces.read("trace")]


def test_without_a_finding_the_commands_that_cost_most_are_named(run):
    _, found, printed = run("tpm2_createprimary -T device:/dev/tpm0 -Q -G ecc -c saved")
    assert found == []
    assert re.search(r"Most of the time on \S+, \d+%, goes to TPM2_CreatePrimary\.$", printed)

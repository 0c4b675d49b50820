import hashlib
import json
import statistics
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from dilithium_py.ml_dsa import ML_DSA_44

from fixtures.cli import cli
from swtpm_timing import profiles
from swtpm_timing.errors import InputError, Refused
from swtpm_timing.launch import compiler
from swtpm_timing.options import Options
from swtpm_timing.papers import post_quantum_tables
from swtpm_timing.papers.designs.post_quantum import Algorithm, PostQuantumTpm, check_quote
from swtpm_timing.pricing import Work
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.wire import TpmError, u16, u32
from tools.shipped_profiles import memory_tables

DIGEST = bytes(range(64))
RC_SIGNATURE, RC_HANDLE, RC_MEMORY = 0x9B, 0x8B, 0x904
CRB_BUFFER_SIZE = 3968


def started(profile):
    return swtpm.started("2.0", profile, Options(mode="account"), extensions=["post-quantum"])


@pytest.fixture(scope="module")
def running():
    with started(profiles.find("mldsa-fast")) as timed:
        yield timed


@pytest.fixture
def tpm(running):
    return PostQuantumTpm(running.connection)


def refusal(action, *arguments):
    with pytest.raises(TpmError) as raised:
        action(*arguments)
    return raised.value.rc


def damaged(halves, which):
    return [bytes([h[0] ^ 1]) + h[1:] if place == which else h for place, h in enumerate(halves)]


@pytest.mark.parametrize("algorithm", Algorithm)
def test_a_signature_verifies_only_if_every_half_does(running, tpm, algorithm):
    key = tpm.create(algorithm)
    signature = tpm.sign(key, DIGEST)
    tpm.verify(key, DIGEST, signature)
    assert running.records()[-1].in_bytes <= CRB_BUFFER_SIZE
    assert refusal(tpm.verify, key, DIGEST[1:], signature) == RC_SIGNATURE
    for half in range(len(signature)):
        assert refusal(tpm.verify, key, DIGEST, damaged(signature, half)) == RC_SIGNATURE
    tpm.delete(key)
    assert refusal(tpm.sign, key, DIGEST) == RC_HANDLE


@pytest.mark.parametrize("algorithm", [Algorithm.MLDSA, Algorithm.HYBRID])
def test_an_independent_implementation_agrees(tpm, algorithm):
    key, message = tpm.create(algorithm), b"SIGN" + bytes([algorithm]) + DIGEST
    signature = tpm.sign(key, DIGEST)
    assert ML_DSA_44.verify(key.publics[-1], message, signature[-1])
    assert not ML_DSA_44.verify(key.publics[-1], message[:-1], signature[-1])

    public, private = ML_DSA_44.keygen()
    theirs = replace(key, publics=[*key.publics[:-1], public])
    tpm.verify(theirs, DIGEST, [*signature[:-1], ML_DSA_44.sign(private, message)])


def test_half_a_hybrid_is_no_signature(tpm):
    key = tpm.create(Algorithm.HYBRID)
    half = replace(key, algorithm=Algorithm.MLDSA, publics=key.publics[1:])
    assert refusal(tpm.verify, half, DIGEST, tpm.sign(key, DIGEST)[1:]) == RC_SIGNATURE


def test_a_quote_vouches_for_fresh_pcrs(tpm):
    key, nonce, event = tpm.create(Algorithm.HYBRID), b"nonce", b"e" * 32
    tpm.tpm.call(0x182, u32(1) + u16(0x0B) + event, authorized=[16])
    pcrs = {16: hashlib.sha256(bytes(32) + event).digest(), 0: bytes(32)}
    quote = tpm.quote(key, nonce, list(pcrs))
    check_quote(key, nonce, pcrs, quote)
    forged = tpm.sign(key, b"\1\0\1" + quote.pcr_digest + nonce)
    for reason, challenge, expected, signature in (
        ("does not verify", b"other", pcrs, quote.signature),
        ("PCRs are not", nonce, pcrs | {16: bytes(32)}, quote.signature),
        ("ed25519", nonce, pcrs, damaged(quote.signature, 0)),
        ("mldsa44", nonce, pcrs, damaged(quote.signature, 1)),
        ("lacks a half", nonce, pcrs, quote.signature[:1]),
        ("does not verify", nonce, pcrs, forged),
    ):
        with pytest.raises(Refused, match=reason):
            check_quote(key, challenge, expected, replace(quote, signature=signature))


def test_what_does_not_fit_fails_and_is_not_charged(tmp_path):
    (tmp_path / "small.toml").write_text('format = 1\nextends = "mldsa-fast"\nram_bytes = 32768')
    with started(profiles.load(tmp_path / "small.toml")) as timed:
        tpm = PostQuantumTpm(timed.connection)
        assert refusal(tpm.sign, tpm.create(Algorithm.HYBRID), DIGEST) == RC_MEMORY
        assert timed.records()[-1].ops == {}


def test_signing_takes_a_whole_number_of_attempts():
    pricer = compiler.pricer(profiles.find("mldsa-low-memory"), Options())
    work = Work("TPM2_PQ_Sign", 0, 0, {"mldsa_sign_44": 1})
    overhead_ms = pricer.charge(replace(work, ops={})).time_ms
    times = [pricer.charge(work).time_ms - overhead_ms for _ in range(20000)]
    assert statistics.mean(times) == pytest.approx(121.34284, rel=0.02)
    attempts = [1 + (ms - 39.01973) / ((121.34284 - 39.01973) / 3.25) for ms in times]
    assert all(abs(count - round(count)) < 1e-3 for count in attempts)
    assert Counter(map(round, attempts))[1] / len(times) == pytest.approx(1 / 4.25, abs=0.01)


def test_a_chip_without_mldsa_prices_it_as_assumed():
    pricer = compiler.pricer(profiles.find("infineon-slb9670"), Options())
    for op in ("mldsa_keygen_44", "mldsa_sign_44", "mldsa_verify_44", "ecc_sign_ed25519"):
        charge = pricer.charge(Work("TPM2_PQ_Sign", 0, 0, {op: 1}))
        assert (charge.basis, charge.assumed_ms > 10) == ("assumed", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ram_bytes = -1", "must not be negative"),
        ("memory.mldsa_sing_44.size_bytes = 1", "did you mean mldsa_sign_44"),
        ("memory.hmac.size_bytes = 1", "memory.hmac.source: missing"),
        ('costs.mldsa_sign_44 = {time_ms=1, min_ms=2, basis="assumed", source="x"}', "min_ms"),
    ],
)
def test_bad_figures_are_refused(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(f'format = 1\nextends = "mldsa-fast"\n{text}')
    with pytest.raises(InputError, match=message):
        profiles.load(tmp_path / "bad.toml")


def test_reproduce_post_quantum():
    result = json.loads(cli("reproduce", "post-quantum", "--json").stdout)
    assert len(result["operations"]) == 15
    needs = {row["variant"]: row for row in result["variants"]}
    assert needs["H-ML-DSA"]["signature_bytes"] == 2420 + 64
    recorded = post_quantum_tables.recorded()
    signing = recorded.of("mldsa", "plain", "sign").peak_bytes
    assert needs["ML-DSA"]["least_ram_bytes"] == signing + 2560 + 2420

    assert result["measured_here"]
    for here, then in zip(result["peaks"], post_quantum_tables.peaks(recorded), strict=True):
        # These peaks are OpenSSL's, and change with its version.
        tolerance = 0.4 if then.variant in ("ECC", "H-ML-DSA_smallest") else 0.1
        assert here["massif_kib"] == pytest.approx(then.massif_kib, rel=tolerance)
    assert [claim["holds"] for claim in result["claims"][:4]] == [True] * 4


def test_without_valgrind_the_recorded_figures_are_shown_as_such(monkeypatch):
    monkeypatch.setattr(post_quantum_tables, "can_measure", lambda: False)
    monkeypatch.setattr(post_quantum_tables, "measure", lambda: ([], []))
    said = cli("reproduce", "post-quantum", in_process=True).stdout
    assert said.startswith("Recorded earlier, since this host has no Valgrind")
    signing = post_quantum_tables.recorded().of("mldsa", "smallest", "sign")
    assert f"{signing.peak_bytes / 1024:.2f}" in said


@pytest.mark.parametrize(("variant", "name"), memory_tables.PROFILES.items())
def test_the_profile_chooses_the_variant_and_swtpm_never_loads_it(variant, name):
    with started(profiles.find(name)) as timed:
        tpm = PostQuantumTpm(timed.connection)
        tpm.sign(tpm.create(Algorithm.MLDSA), DIGEST)
        own = psutil.Process(timed.process.pid)
        loaded = [
            [Path(one.path).name for one in process.memory_maps() if "libmldsa" in one.path]
            for process in (own, *own.children(recursive=True))
        ]
        assert loaded == [[], [], [f"libmldsa-{variant}.so"]]
        assert timed.trace.header["mldsa_variant"] == variant

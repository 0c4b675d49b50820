"""What profiles charge."""

import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.options import Options
from swtpm_timing.pricing import OPS, Work, spelling_of
from swtpm_timing.profiles import Cost, Profile, gaps

KEY = Work("TPM_CreateWrapKey", 0, 0, {"rsa_keygen_2048": 1}, "rsa2048")
SIGN = Work("TPM_Sign", 83, 311, {"sha1_block": 16, "rsa_sign_2048": 1}, "rsa2048")
INFINEON = profiles.find("infineon-1.2")

works = st.builds(
    Work,
    command=st.sampled_from(["TPM_Sign", "TPM_ChangeAuth", "TPM_SHA1Update", "TPM_0x20000000"]),
    in_bytes=st.integers(0, 4096),
    out_bytes=st.integers(0, 4096),
    ops=st.dictionaries(st.sampled_from(OPS[3:]), st.integers(0, 3), max_size=3),
    variant=st.sampled_from(["", "rsa2048"]),
)


def charges(profile, run, **options):
    pricer = compiler.pricer(profile, Options(**options))
    return [pricer.charge(work).time_ms for work in run]


def test_key_generation_is_seeded_long_tailed_and_marked():
    times = charges(INFINEON, [KEY] * 4000)
    [mean] = charges(INFINEON, [KEY], variance="mean")
    assert mean == pytest.approx(12355 + 19.225)
    assert statistics.mean(times) == pytest.approx(mean, rel=0.04)
    assert statistics.quantiles(times, n=100)[98] > 3.5 * statistics.median(times)
    assert max(times) <= charges(INFINEON, [KEY], variance="worst")[0]
    assert times[:9] == charges(INFINEON, [KEY] * 9) != charges(INFINEON, [KEY] * 9, seed=1)
    assert compiler.pricer(INFINEON, Options()).charge(KEY).basis == "assumed"


def test_a_seed_means_the_same_in_every_release():
    assert charges(INFINEON, [KEY] * 2, seed=1) == [8009.745133, 22053.29687]


def test_other_commands_do_not_move_a_sequence():
    assert charges(INFINEON, [SIGN, KEY, SIGN, KEY])[1::2] == charges(INFINEON, [KEY, KEY])


def test_no_work_is_free_under_the_seven_variables():
    paper = profiles.find("infineon-1.2-paper")
    costs = gaps.filled(paper.costs)
    assert [op for op, cost in costs.items() if not cost.time_ms] == ["nv_write", "hmac"]
    assert costs["rsa_sign_1024"].time_ms == pytest.approx(308.88 / 8)
    assert (costs["rsa_sign_1024"].basis, costs["rsa_verify_2048"].basis) == ("assumed", "derived")
    assert costs["rsa_keygen_2048"].time_ms == pytest.approx(12355, abs=1)


def test_a_faster_engine_speeds_up_the_measured_commands(tmp_path):
    (tmp_path / "faster.toml").write_text(
        'format = 1\nextends = "infineon-1.2"\n[costs]\n'
        'rsa_sign_2048 = { time_ms = 108.88, basis = "assumed", source = "what if" }'
    )
    charge = compiler.pricer(profiles.load(tmp_path / "faster.toml"), Options()).charge(SIGN)
    assert (charge.time_ms, charge.basis) == (pytest.approx(128.9), "assumed")


def test_one_outlier_does_not_inflate_the_mean():
    free = profiles.find("instant").costs
    jitter = Cost(4.1, "measured", "a test", quantiles_ms={0: 3.9, 99: 4.1, 100: 100.0})
    times = charges(Profile("jittery", {**free, "command": jitter}), [KEY] * 50_000)
    assert statistics.mean(times) == pytest.approx(4.1, rel=0.01)
    assert 3.9 <= min(times) < 50 < max(times) <= 100


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(works, max_size=5), st.integers(0, 2**64 - 1))
def test_scale_multiplies_and_worst_bounds(run, seed):
    plain = charges(INFINEON, run, seed=seed)
    assert charges(INFINEON, run, seed=seed, scale=3) == pytest.approx(
        [3 * ms for ms in plain], abs=1e-5
    )
    worst = charges(INFINEON, run, seed=seed, variance="worst")
    assert all(0 <= ms <= bound for ms, bound in zip(plain, worst, strict=True))


@pytest.mark.parametrize(
    ("given", "traced"),
    [
        ("tpm2_sign", "TPM2_Sign"),
        ("TPM2_0x0000015D", "TPM2_Sign"),
        ("TPM_0x00000017", "TPM_Seal"),
        ("TPM_0x0000015d", "TPM_0x0000015d"),
        ("tpm2_0x20000001", "TPM2_0x20000001"),
        ("TPM2_0x15d", None),
    ],
)
def test_a_command_by_name_or_code_is_spelt_as_traces_have_it(given, traced):
    assert spelling_of(given) == traced

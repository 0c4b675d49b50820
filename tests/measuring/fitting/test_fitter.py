"""The fitter and the writer, on times made up from known costs."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.fitting import Observation, combined, fit
from swtpm_timing.measuring.workloads import ALGTEST, FURTHER, Test
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import Cost, Profile, toml_writer

WORK = workloads.shipped_work()
RANDOM = WORK[Test("TPM2_GetRandom", "bytes=32")]
KEY = WORK[Test("TPM2_Create", "key=RSA-2048")]

quick = settings(max_examples=20, derandomize=True, deadline=None)


def mean_pricer(profile):
    return compiler.pricer(profile, Options(variance="mean"))


def observed(profile, works):
    pricer = mean_pricer(profile)
    return [Observation(work, pricer.charge(work).time_ms, "a test") for work in works]


def works_of(tests):
    return [WORK[test] for test in tests if test in WORK]


def written_and_read(profile, folder):
    path = folder / f"{profile.name}.toml"
    path.write_text(toml_writer.dumps(profile, profile.description or ""), encoding="utf-8")
    return replace(profiles.load(path), path=profile.path)


@pytest.mark.parametrize("name", ["infineon-slb9670", "amd-ftpm", "infineon-slb9673"])
def test_every_observed_time_comes_back(name):
    observations = observed(profiles.find(name), works_of(ALGTEST + FURTHER))
    pricer = mean_pricer(fit(observations, "fitted"))
    for each in observations:
        assert pricer.charge(each.work).time_ms == pytest.approx(each.mean_ms, rel=0.02, abs=0.3)


def test_commands_that_were_not_timed_follow_from_their_work():
    chip = Profile("costs alone", profiles.find("stmicro-st33-1.258").costs)
    pricer = mean_pricer(fit(observed(chip, works_of(ALGTEST)), "fitted"))
    for each in observed(chip, works_of(FURTHER)):
        assert pricer.charge(each.work).time_ms == pytest.approx(each.mean_ms, rel=0.05), each.work


def test_a_timed_command_is_measured_though_it_is_usually_assumed():
    write = WORK[Test("TPM2_NV_Write", "bytes=32")]
    observations = observed(profiles.find("infineon-slb9670"), works_of(ALGTEST))
    assert mean_pricer(fit(observations, "without")).charge(write).basis == "assumed"
    pricer = mean_pricer(fit([*observations, Observation(write, 17.0, "a test")], "with"))
    charge = pricer.charge(write)
    assert (charge.time_ms, charge.basis) == (pytest.approx(17), "measured")
    increment = pricer.charge(WORK[Test("TPM2_NV_Increment")])
    assert (increment.time_ms, increment.basis) == (pytest.approx(17, abs=1), "derived")


def test_tpm12_with_a_failed_command():
    paper = profiles.find("atmel-1.2-paper")
    works = [time.work for time in profiles.find("atmel-1.2").commands.values()]
    failed = Work("TPM_LoadKey2", 900, 10, {}, rc=1)
    fitted = fit(observed(paper, [*works, failed, Work("TPM_GetRandom", 14, 400, {})]), "fitted")
    assert fitted.tpm_version == "1.2"
    assert ("TPM_LoadKey2", "") not in fitted.commands
    for op in ("command", "rsa_sign_2048", "rsa_decrypt_2048", "rsa_encrypt_2048"):
        assert fitted.costs[op].time_ms == pytest.approx(paper.costs[op].time_ms, rel=0.03)


def test_too_little_is_refused_unless_another_chip_lends_the_rest():
    few = [Observation(RANDOM, 9.0, "a test")]
    for observations in ([], few, [Observation(KEY, 5000.0, "a test")]):
        with pytest.raises(InputError, match="too little"):
            fit(observations, "fitted")
    pricer = mean_pricer(fit(few, "fitted", like=profiles.find("infineon-slb9670")))
    assert (pricer.charge(RANDOM).basis, pricer.charge(KEY).basis) == ("measured", "assumed")


def test_one_odd_machine_does_not_move_the_time():
    runs = [Observation(RANDOM, ms, "a test", 100) for ms in (4.0, 4.1, 40.0)]
    assert (combined(runs).mean_ms, combined(runs).samples) == (4.1, 300)


@pytest.mark.parametrize(("samples", "prime_search"), [(5, True), (100, False)])
def test_a_few_keys_are_too_few_for_a_tail(samples, prime_search):
    keys = Observation(KEY, 5000.0, "a test", samples, {0: 900, 50: 4500, 90: 8000, 100: 15000})
    fitted = fit([Observation(RANDOM, 4.0, "a test"), keys], "x", like=profiles.find("intel-ptt"))
    assert fitted.costs["rsa_keygen_2048"].prime_search == prime_search
    assert mean_pricer(fitted).charge(KEY).time_ms == pytest.approx(5000, rel=1e-3)


USUAL = [work for test, work in WORK.items() if test in ALGTEST and "2048" in test.parameters]


@quick
@given(st.lists(st.floats(0, 1e5), min_size=len(USUAL) + 1, max_size=len(USUAL) + 1))
def test_any_times_give_a_profile_that_loads(tmp_path_factory, times):
    observations = [
        Observation(work, ms, "a test", 100, {0: ms / 2, 50: ms, 100: 3 * ms})
        for work, ms in zip([RANDOM, *USUAL], times, strict=True)
    ]
    fitted = fit(observations, "fitted")
    assert written_and_read(fitted, tmp_path_factory.mktemp("fitted")) == fitted
    assert mean_pricer(fitted).charge(RANDOM).time_ms == pytest.approx(times[0], 1e-4, 1e-5)


@quick
@given(st.text(min_size=1).filter(str.strip) | st.sampled_from(['a"\n[costs]\x7f\\', "s1"]))
def test_users_text_stays_text(tmp_path_factory, text):
    costs = dict.fromkeys(profiles.find("instant").costs, Cost(1e-7, "assumed", text))
    profile = Profile("odd", costs, vendor=text, description=text)
    assert written_and_read(profile, tmp_path_factory.mktemp("odd")) == profile


@pytest.mark.parametrize("name", ["infineon-1.2", "dtpm3-prime-pool", "infineon-slb9670"])
def test_a_profile_reads_back_as_it_was_written(name, tmp_path):
    profile = replace(profiles.find(name), name="copy")
    assert written_and_read(profile, tmp_path) == profile

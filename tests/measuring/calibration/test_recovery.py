"""Calibration gives back the times of a profile that it is not told."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.calibration import ResourceManager, chip, measured
from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.calibration import report
from swtpm_timing.measuring.calibration.access import Secrets
from swtpm_timing.measuring.calibration.sampling import Plan, makes_rsa_key, without_outliers
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.options import Options
from swtpm_timing.profiles import toml_writer
from swtpm_timing.tpm.tpm12 import WELL_KNOWN_SECRET

TPM2 = "infineon-slb9670-7.85"
QUICK = Plan(samples=2, key_samples=1, nv=True)
SIGN = Test("TPM2_Sign", "key=RSA-2048;scheme=RSASSA;bytes=32")
CONTEXT_LOAD = Test("TPM2_ContextLoad", "key=RSA-2048")
FEW = ("TPM2_GetRandom", "TPM2_Hash", "TPM2_Sign", "TPM2_RSA_Decrypt", "TPM2_PolicyPCR")


def charges(profile, works):
    pricer = compiler.pricer(profile, Options(variance="mean"))
    return {test: pricer.charge(work) for test, work in works.items()}


def written(found, tmp_path):
    (tmp_path / "mine.toml").write_text(toml_writer.dumps(report.profile_of(found, "mine")))
    return profiles.load(tmp_path / "mine.toml")


def assert_recovered(profile, name, works):
    truth = charges(profiles.find(name), works)
    for test, charge in charges(profile, works).items():
        assert charge.time_ms == pytest.approx(truth[test].time_ms, rel=0.02, abs=0.3), test


@pytest.fixture(scope="module")
def found20(works20):
    with chip(TPM2, "2.0") as connection:
        return measured(connection, works20, QUICK)


def test_tpm2_is_recovered_and_marked_measured(found20, works20, tmp_path):
    profile = written(found20, tmp_path)
    assert not found20.skipped
    assert not found20.resource_manager
    assert_recovered(profile, TPM2, works20)
    stated = {key[0] for key, time in profile.commands.items() if time.cost.basis == "measured"}
    assert stated >= {test.command for test in works20}
    assert (profile.tpm_version, profile.vendor) == ("2.0", "IBM")


def test_tpm12_is_recovered(owned, works12, tmp_path):
    name = "infineon-1.2"
    with chip(name, "1.2", state=owned.state) as connection:
        found = measured(connection, works12, QUICK, Secrets(owner=WELL_KNOWN_SECRET))
    assert not found.skipped
    profile = written(found, tmp_path)
    assert_recovered(profile, name, works12)


def test_a_held_out_command_has_no_part_in_its_prediction(found20):
    read_clock = Test("TPM2_ReadClock")
    few = {t: m for t, m in found20.taken.items() if t.command in FEW or t == read_clock}
    slow = replace(few[read_clock], samples_ms=[500.0, 500.0])
    found = replace(found20, taken={**few, read_clock: slow})
    rows = report.rows(found, report.profile_of(found, "mine"))
    row = next(row for row in rows if row.command == read_clock.command)
    assert row.profile_ms == pytest.approx(500)
    assert row.held_out_ms == pytest.approx(few[read_clock].mean_ms, rel=0.2)
    assert row.held_out_error_percent < -95
    assert report.held_out(rows).tests == len(rows)


def test_the_spread_of_a_command_is_kept(works20, tmp_path):
    works = {test: work for test, work in works20.items() if test.command in FEW}
    with chip(TPM2, "2.0", variance="sampled") as connection:
        found = measured(connection, works, Plan(samples=40))
    figure = written(found, tmp_path).commands["TPM2_Sign", "rsa2048:rsassa"].cost
    samples = found.taken[SIGN].samples_ms
    assert min(samples) < max(samples)
    assert figure.quantiles_ms[0] == pytest.approx(min(samples), rel=1e-3)
    assert figure.quantiles_ms[100] == pytest.approx(max(samples), rel=1e-3)


def test_a_resource_managers_swapping_is_taken_out(works20):
    works = {test: work for test, work in works20.items() if not makes_rsa_key(test)}
    with chip(TPM2, "2.0") as connection:
        found = measured(ResourceManager(connection), works, QUICK)
    truth = charges(profiles.find(TPM2), works)
    assert found.resource_manager
    assert [test.command for test in found.skipped] == ["TPM2_FlushContext"]
    for test, measurement in found.taken.items():
        slack_ms = 5 if measurement.estimated else 0.3
        assert measurement.mean_ms == pytest.approx(truth[test].time_ms, abs=slack_ms), test
    commands = report.profile_of(found, "mine").commands
    assert commands["TPM2_Sign", "rsa2048:rsassa"].cost.basis == "measured"
    assert commands["TPM2_ContextLoad", works[CONTEXT_LOAD].variant].cost.basis == "derived"


def test_one_pause_of_the_host_is_dropped_but_a_slow_habit_is_kept():
    steady = [4.0, 4.1, 4.2, 4.1] * 10
    assert without_outliers([*steady, 90.0]) == steady
    assert len(without_outliers([*steady, *[9.0] * 5])) == 45


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(0.01, 1e5), min_size=1, max_size=100))
def test_few_samples_are_ever_dropped_and_never_the_quickest(samples):
    kept = without_outliers(samples)
    assert len(kept) >= len(samples) - max(1, len(samples) // 20)
    assert sorted(kept) == sorted(samples)[: len(kept)]
    assert kept

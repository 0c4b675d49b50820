"""The shipped TPM 2.0 profiles, in a running swtpm."""

import time
from dataclasses import replace

import pytest

from fixtures.tpms import exercise_tpm2, tpm2_tools
from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.workloads import Test, Workbench, prepared
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Tpm2

CHIP = "infineon-slb9670-7.85"
POOL = "dtpm3-prime-pool"
KEY = Test("TPM2_Create", "key=RSA-2048")
SIGN = Test("TPM2_Sign", "key=RSA-2048;scheme=RSASSA;bytes=32")


def started(name, **options):
    return swtpm.started(
        "2.0", profiles.find(name), Options(mode="account", persona=False, **options)
    )


def take(running, test, samples):
    """Return the records of a test's samples."""
    with Workbench.on(Tpm2(running.connection)) as bench, prepared(bench, test) as step:
        for _ in range(samples):
            step()
    return [r for r in running.records() if (r.command, r.rc) == (test.command, 0)][-samples:]


def test_tpm2_tools_work_and_one_seed_charges_the_same_on_fresh_states():
    runs = []
    for _ in range(2):
        with started(CHIP, seed=1) as running:
            exercise_tpm2(running)
            runs.append(running.records())
    assert [record.charged_ms for record in runs[0]] == [record.charged_ms for record in runs[1]]
    with started(CHIP, seed=2) as running:
        tpm2_tools(running, "createprimary -G rsa -c rsa-parent")
        other = running.records()
    assert sum(r.charged_ms for r in other) != sum(r.charged_ms for r in runs[0][: len(other)])


def test_the_first_signature_is_charged_as_the_second():
    with started(CHIP, variance="mean") as running:
        first, second = take(running, SIGN, 2)
    assert first.charged_ms == second.charged_ms == pytest.approx(187.5, abs=1)
    assert first.basis == second.basis == "measured"


def test_keys_are_charged_as_the_pricer_draws_them():
    with started(CHIP) as running:
        keys = take(running, KEY, 3)
    pricer = compiler.pricer(profiles.find(CHIP), Options())
    work = workloads.shipped_work()[KEY]
    assert [key.charged_ms for key in keys] == [pricer.charge(work).time_ms for _ in keys]
    assert {key.basis for key in keys} == {"measured"}


def test_a_primary_key_costs_the_same_each_time_and_leaves_the_pool_alone():
    with started(POOL) as running:
        same = ["createprimary -G rsa -c parent"] * 2
        tpm2_tools(running, *same, "createprimary -C e -G rsa", "create -C parent -G rsa")
        records = [r for r in running.records() if r.command.startswith("TPM2_Create") and not r.rc]
    first, again, other, ordinary = (record.charged_ms for record in records)
    assert first == again != other
    assert min(first, other) > 400 > ordinary


def test_the_pool_empties_and_refills_while_the_chip_is_idle():
    work = workloads.shipped_work()[KEY]
    pricer = compiler.pricer(profiles.find(POOL), Options())
    for idle_ms in (0, 120_000):
        works = [replace(work, idle_ms=idle_ms), work, work, work]
        *pooled, searched = (pricer.charge(each).time_ms for each in works)
        assert pooled == pytest.approx([300] * 3, abs=0.2)
        assert searched > 400


def test_idle_time_reaches_the_pool_at_the_scaled_pace():
    scale = 1e-6
    with started(POOL, scale=scale) as running:
        for _ in range(4):
            time.sleep(0.1)  # more than a day of the chip's
            (key,) = take(running, KEY, 1)
            assert key.charged_ms / scale == pytest.approx(300, abs=2)

"""The shipped TPM 2.0 profiles, through the pricer."""

import itertools
import json

import numpy as np
import pytest

from fixtures.cli import cli
from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.fitting import field
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.measuring.workloads import CATALOGUE, FURTHER, Test
from swtpm_timing.options import Options
from swtpm_timing.papers import validation
from swtpm_timing.profiles import spreads

# The least that Linux or SeaBIOS allows a command that does no public-key work.
SHORT_LIMIT_MS = 750


@pytest.fixture(scope="module")
def library():
    return Library.shipped()


@pytest.fixture(scope="module")
def shipped(library):
    return {name: chip.shipped() for name, chip in library.chips.items()}


@pytest.fixture(scope="module")
def pricers(shipped):
    return {name: compiler.pricer(each, Options(variance="mean")) for name, each in shipped.items()}


def test_the_recorded_work_covers_the_catalogue(library):
    lacking = ("AES-192", "SM4", "SHA3_", "SM3")  # in libtpms 0.9
    tests = {test for test in CATALOGUE if not any(name in test.parameters for name in lacking)}
    assert tests <= library.work.keys()


def test_aliases_never_move():
    aliases = {
        "amd-ftpm": "3.87.0.5",
        "infineon-slb9665": "5.63.13.6400",
        "infineon-slb9670": "7.85.17.51968",
        "intel-ptt": "600.18.25.2027",
        "nuvoton-npct6xx": "1.3.1.0",
        "nuvoton-npct75x": "7.2.2.0",
        "stmicro-st33": "1.512.0.0",
    }
    assert {name: profiles.find(name).firmware for name in aliases} == aliases


def test_each_timed_test_is_charged_its_time_as_measured(library, pricers):
    for chip in validation.tpmscan_chips(library):
        for test, observation in library.observations(chip, chip.rows).items():
            # A trace cannot tell SM2's key exchange from ECDH's.
            if test.get("scheme") == "SM2" and test.command[5:] in ("EC_Ephemeral", "ZGen_2Phase"):
                continue
            charge = pricers[chip.name].charge(observation.work)
            near = 0.05 if test.command == "TPM2_EC_Ephemeral" else 0.001
            assert charge.basis == "measured", (chip.name, test)
            assert abs(charge.time_ms / observation.mean_ms - 1) < near, (chip.name, test)


def test_draws_have_the_stated_mean(shipped):
    for profile in shipped.values():
        for figure in (*profile.costs.values(), *(t.cost for t in profile.commands.values())):
            line = spreads.points(figure) or [(0, 1), (1, 1)]
            pieces = [(q - p) * (r + s) / 2 for (p, r), (q, s) in itertools.pairwise(line)]
            assert abs(sum(pieces) - 1) < 0.005


def test_untimed_commands_are_marked_and_plausible(library, shipped, pricers):
    random = library.work[Test("TPM2_GetRandom", "bytes=32")]
    for name, pricer in pricers.items():
        least_ms = pricer.charge(random).time_ms / 3
        for work in (library.work[test] for test in FURTHER if test in library.work):
            if (work.command, work.variant) not in shipped[name].commands:
                charge = pricer.charge(work)
                assert charge.basis != "measured", (name, work)
                assert charge.time_ms > least_ms, (name, work)
                if not any(op[:3] in ("rsa", "ecc") for op in work.ops):
                    assert charge.time_ms < SHORT_LIMIT_MS, (name, work)


def test_loading_a_key_costs_most_of_wrapping_one(library, pricers):
    create, load = (library.work[Test(f"TPM2_{c}", "key=HMAC-SHA256")] for c in ("Create", "Load"))
    for name, pricer in pricers.items():
        load_ms, create_ms = (pricer.charge(work).time_ms for work in (load, create))
        # Microsoft's limit of 100 ms, for an RSA key, caps a Load that is only assumed.
        assert min(create_ms / 2, 90) < load_ms < create_ms, name


@pytest.mark.parametrize(
    ("name", "test", "basis"),
    [
        ("infineon-slb9670-7.85", "Load key=RSA-2048", "derived"),
        ("infineon-slb9670-7.85", "CreatePrimary key=RSA-2048", "derived"),
        ("infineon-slb9670-7.85", "PCR_Extend hash=SHA256", "derived"),
        ("infineon-slb9670-7.85", "NV_Write bytes=32", "assumed"),
        ("infineon-slb9670-7.85", "Create key=RSA-3072", "assumed"),
        ("infineon-slb9670-7.85", "Hash hash=SHA512;bytes=256", "assumed"),
        ("infineon-slb9670-7.85", "SequenceUpdate hash=SHA384;bytes=128", "assumed"),
        ("infineon-slb9670-7.85", "Sign key=ECC-NIST_P256;scheme=ECSCHNORR;bytes=32", "assumed"),
        ("infineon-slb9670-7.2", "Sign key=RSA-2048;scheme=RSASSA;bytes=32", "assumed"),
        ("amd-ftpm-3.87", "VerifySignature key=ECC-NIST_P256;scheme=ECDSA;bytes=32", "derived"),
        ("infineon-slb9672", "Sign key=ECC-NIST_P256;scheme=ECDSA;bytes=32", "measured"),
        ("dtpm3-prime-pool", "GetRandom bytes=32", "assumed"),
    ],
)
def test_basis(library, pricers, name, test, basis):
    assert pricers[name].charge(library.work[Test(*f"TPM2_{test}".split())]).basis == basis


def test_encrypt_decrypt_2_is_charged_as_its_twin(library, pricers):
    how = "key=AES-128;mode=CFB;dir=encrypt;bytes=256"
    old, new = (library.work[Test(f"TPM2_EncryptDecrypt{n}", how)] for n in ("", "2"))
    amd = pricers["amd-ftpm-3.87"]
    assert (amd.charge(new).time_ms, amd.charge(new).basis) == (amd.charge(old).time_ms, "derived")
    assert pricers["infineon-slb9670-7.85"].charge(new).basis == "assumed"


def test_slb9672_hashes_at_its_published_rate(library, pricers):
    update = library.work[Test("TPM2_SequenceUpdate", "hash=SHA256;bytes=1024")]
    assert pricers["infineon-slb9672"].charge(update).time_ms == pytest.approx(11.804)


def test_a_thousand_rsa_keys_have_the_chips_tail(library, shipped):
    pricer = compiler.pricer(shipped["infineon-slb9670-7.85"], Options())
    work = library.work[Test("TPM2_Create", "key=RSA-2048")]
    times = np.array([pricer.charge(work).time_ms for _ in range(1000)])
    assert np.percentile(times, [10, 50, 90]) == pytest.approx([3780, 9020, 19160], rel=0.1)
    assert 5 <= sum(times > 30_000) <= 22


def test_a_machine_that_was_left_out_is_predicted(library):
    several = [chip for chip in library.chips.values() if chip.run_count >= validation.SEVERAL_RUNS]
    errors = validation.Errors.of(
        p for c in several for p in validation.without_each_machine(library, c)
    )
    assert errors.count > 2000
    assert errors.meets_target


def test_reproduce_chips_keeps_calibration_apart_from_validation():
    result = json.loads(cli("reproduce", "chips", "infineon-slb9670", "--json").stdout)
    (row,) = result["profiles"]
    keys = ("calibration", "machine_left_out", "command_left_out")
    medians = [row[key]["median_percent"] for key in keys]
    assert 0 < medians[0] < medians[1] < medians[2] < 30
    assert "no profile made from" in cli("reproduce", "chips", "instant", status=2).stderr


def test_reproduce_ftpm():
    found = json.loads(cli("reproduce", "ftpm", "--json").stdout)
    assert all(ratio["median_to_median"] > 1 for ratio in found["ratios"])
    for prime in found["candidates"]:
        assert prime["median"] == pytest.approx(prime["paper_median"], rel=0.15)
        assert 1500 < prime["worst"] <= 3145


def test_no_command_costs_less_than_a_part_of_its_work_unless_both_were_measured(
    library, shipped, pricers
):
    for name, pricer in pricers.items():
        for pair in field.ORDERINGS:
            lesser, greater = (pricer.charge(library.work[test]) for test in pair)
            if lesser.time_ms > 1.001 * greater.time_ms:
                work = library.work[pair[1]]
                if name == "dtpm3-prime-pool" and "rsa_keygen_2048" in work.ops:
                    continue  # Its primes are ready.
                source = shipped[name].commands[work.command, work.variant].cost.source
                assert field.OUT_OF_ORDER in source or "no slower" in source, (name, pair)


def test_a_primary_key_comes_from_no_pool(library, shipped):
    work = library.work[Test.named("CreatePrimary key=RSA-2048")]
    mean, worst = (
        compiler.pricer(shipped["infineon-slb9672"], Options(variance=one)).charge(work)
        for one in ("mean", "worst")
    )
    assert (mean.time_ms >= 5000, worst.time_ms >= 24_229, mean.basis) == (True, True, "assumed")


def test_an_assumed_time_of_a_pcs_chip_keeps_to_microsofts_limit(library, pricers):
    increment = library.work[Test.named("NV_Increment")]
    charges = {name: pricers[name].charge(increment).time_ms for name in pricers}
    for chip in library.chips.values():
        assert charges[chip.name] <= 50.01 or chip.is_slow_run or not chip.is_for_pcs
    assert charges["infineon-slb9673"] > 50


def test_reproduce_field_leaves_each_report_out():
    result = json.loads(cli("reproduce", "field", "--json").stdout)
    (key,) = (row for row in result["rows"] if row["what"] == "RSA-2048 primary key, unit 1")
    assert key["charged_low_ms"] < key["charged_ms"] < key["shipped_ms"] < key["published_ms"]
    assert result["scores"]["all"]["rows"] == len(result["rows"]) > 30

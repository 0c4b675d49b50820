import json
import shutil
from xml.etree import ElementTree

import pytest

from fixtures.cli import study
from fixtures.studies import IMAGE, OTHER_CHIP, replace_vms, write_study

RSA = "primary('RSA-2048')"


def failures(junit):
    root = ElementTree.parse(junit)
    found = {
        case.get("name"): case.find("failure").text
        for case in root.iterfind(".//testcase[failure]")
    }
    assert int(root.find("testsuite").get("failures")) == len(found)
    return found


def test_one_more_rsa_primary_fails_and_is_named_and_a_rerun_passes(results_of, tmp_path):
    old, junit = results_of(), tmp_path / "junit.xml"
    study("compare", old, results_of(), "--junit", junit)
    assert not failures(junit)

    said = study("compare", old, results_of(RSA), "--junit", junit, status=1)
    assert "TPM2_CreatePrimary: 1 -> 2 calls" in said.stderr
    assert failures(junit)["regression check"].startswith("TPM2_CreatePrimary: 1 -> 2 calls")
    assert "TPM2_GetRandom" not in said.stdout + said.stderr


def test_a_cheap_command_cannot_hide_behind_an_expensive_one_unless_it_is_tolerated(results_of):
    old = results_of(RSA)
    said = study("compare", old, results_of(f"{RSA}; random()"), "--json", status=1)
    assert [one["command"] for one in json.loads(said.stdout)["changes"]] == [
        None,
        "TPM2_GetRandom",
    ]
    tolerance = "[tolerance]\ncount_percent = 50\ncharged_percent = 50"
    study("compare", old, results_of(f"{RSA}; random()", tail=tolerance))


def test_a_slower_key_fails_though_the_counts_are_equal(results_of):
    ecc, rsa = results_of("primary('ECC-NIST_P256', b'2')"), results_of(RSA)
    assert "TPM2_CreatePrimary: 2 -> 2 calls" in study("compare", ecc, rsa, status=1).stderr


def test_cheap_commands_in_place_of_an_expensive_one_pass(results_of):
    study("compare", results_of(RSA), results_of("random(); random()"))


def test_counts_may_vary_as_far_as_the_old_repeats_did(results_of):
    old = results_of("run.guest.seed and random()")
    study("compare", old, results_of("random()"))
    study("compare", old, results_of("random(); random()"), status=1)


def test_results_that_cannot_be_compared_do_not_pass(results_of):
    old = results_of()
    for settings, cause in {
        "scale = 2": "different scales",
        "persona = false": "OLD ran with the chip's persona and NEW without",
        f'profiles = ["{OTHER_CHIP}"]': "share no finished workload",
    }.items():
        assert cause in study("compare", old, results_of(settings=settings), status=2).stderr
    new = results_of()
    shutil.rmtree(next((new / "cells").iterdir()))
    assert "it has not run" in study("compare", old, new, status=1).stderr


@pytest.mark.usefixtures("without_vms")
def test_budgets_fail_a_run_and_a_comparison(tmp_path):
    budgets = """
        [[budgets]]
        command = "TPM2_GetRandom"
        max_count = 3
        [[budgets]]
        phase = "open"
        max_count = 2
        max_charged_ms = 10
        [[budgets]]
        phase = "plain"
        command = "TPM2_GetRandom"
        max_count = 0
        [[budgets]]
        phase = "usee"
        max_count = 99
    """
    junit, folder = tmp_path / "junit.xml", tmp_path / "study.results"
    study("run", write_study(tmp_path, tail=budgets), "--junit", junit, status=1)
    found = failures(junit)
    assert found.pop("budget: charged time of all commands in open").endswith("budget of 10 ms")
    assert found == {
        "budget: count of TPM2_GetRandom in plain": "1, over the budget of 0",
        "budget: phase of all commands in usee": "no run has a phase 'usee' (did you mean use?)",
    }
    assert "3 of 7 checks failed" in study("compare", folder, folder, status=1).stderr


def test_compare_names_the_packages_that_differ(tmp_path, monkeypatch):
    replace_vms(monkeypatch)
    for name, digest in (("old", "1"), ("new", "2")):
        monkeypatch.setenv(IMAGE, digest * 64)
        study("run", write_study(tmp_path), "-o", tmp_path / name)
    shown = study("compare", tmp_path / "old", tmp_path / "new").stdout
    assert shown.split()[-3:] == ["libc6", "111", "222"]
    assert "bash" not in shown

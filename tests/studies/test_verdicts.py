"""The gate follows the work that a program does, and never luck or a harmless detail."""

from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fixtures.cli import study
from fixtures.studies import write_script_study
from swtpm_timing._support.messages import quiet
from swtpm_timing.studies import checks, comparison, definition, execution, store

KEYS = """
tpm2_createprimary -Q -C {hierarchy} -G {algorithm} -c p
tpm2_createprimary -Q -C {hierarchy} -G hmac -a 'sign|fixedtpm|fixedparent|sensitivedataorigin|userwithauth' -c h
seq {lines} >m
"""  # noqa: E501
# No step depends on another. The first that uses a key is answered with TPM_RC_RETRY.
STEPS = {
    "create": "tpm2_create -Q -C p -G ecc -u u -r r",
    "hmac": "tpm2_hmac -c h -o mac m",
    "random": "tpm2_getrandom -o r 8",
    "rsa": "tpm2_create -Q -C p -G rsa2048 -u u -r r",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns the results of a script on a timed TPM. Equal requests share one run."""
    folder, numbers, done = tmp_path_factory.mktemp("verdicts"), count(), {}

    def results(steps, hierarchy="o", algorithm="rsa2048", lines=1, top="", tail=""):
        keys = KEYS.format(hierarchy=hierarchy, algorithm=algorithm, lines=lines)
        key = keys + "\n".join(STEPS.get(step, step) for step in steps), top, tail
        if key not in done:
            path = write_script_study(folder / f"{next(numbers)}.toml", *key)
            loaded = definition.load(path)
            del loaded.manifest.cells[0]  # stock swtpm's
            with store.opened(path.with_suffix(""), loaded.manifest) as stored:
                execution.run(loaded, stored, quiet)
            done[key] = store.load(stored.folder)
            assert not done[key].failures
        return done[key]

    return results


def passes(old, new):
    return not checks.failed(comparison.compare(old, new).checks)


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_only_the_work_decides_a_verdict(run, data):
    step = st.sampled_from(sorted(STEPS))
    algorithm = data.draw(st.sampled_from(["ecc", "rsa2048"]))
    steps = ["create", "hmac", *data.draw(st.lists(step, max_size=1))]
    old, more = run(steps, algorithm=algorithm), data.draw(st.lists(step, min_size=1, max_size=2))
    # The same work passes. Then more work fails, and goes on failing as work is added.
    for extra in range(len(more) + 1):
        new = run(
            data.draw(st.permutations(steps + more[:extra])),
            hierarchy=data.draw(st.sampled_from("oen")),
            algorithm=algorithm,
            top=f"seed = {data.draw(st.integers(0, 1000))}",
        )
        assert passes(old, new) == (extra == 0)
        assert passes(new, old)


def test_a_lucky_key_hides_no_extra_work_and_an_unlucky_one_fails_nothing(run):
    runs = {hierarchy: run(["hmac"], hierarchy) for hierarchy in "oen"}
    slowest, *_, quickest = sorted(runs, key=lambda one: -runs[one].finished[0].tpm.charged_ms)
    assert passes(runs[quickest], runs[slowest])
    assert not passes(runs[slowest], run(["hmac", "hmac"], quickest))


def test_a_command_that_is_sent_again_counts_once(run):
    budget = '[[budgets]]\ncommand = "TPM2_HMAC"\nmax_count = 1'
    first, second = run(["create", "hmac"]), run(["hmac", "create"], tail=budget)
    counts = {row.command: row.count for row in second.finished[0].tpm.commands}
    assert counts["TPM2_HMAC"] == 2
    assert passes(first, second)
    assert passes(second, first)


def test_a_slower_command_fails_only_if_it_matters_to_its_phase(run):
    assert passes(run(["hmac"]), run(["hmac"], lines=23))
    strict = "[tolerance]\ncharged_percent = 0.1"
    assert passes(run(["hmac"]), run(["hmac"], lines=270, tail=strict))
    alone = ["tpm-phase mac", "hmac"]
    assert not passes(run(alone), run(alone, lines=270, tail=strict))


def test_work_that_moves_to_another_phase_passes(run):
    before = ["hmac", "create", "tpm-phase last", "random"]
    assert passes(run(before), run(["hmac", "tpm-phase last", "create", "random"]))


def test_budgets_and_comparisons_take_means_unless_a_budget_is_for_the_worst(run):
    steps = ["rsa"]
    mean = run(steps, algorithm="ecc", top='variance = "mean"')
    limit = f"[[budgets]]\nmax_charged_ms = {mean.finished[0].tpm.charged_ms + 0.01}"
    drawn = [run(steps, algorithm="ecc", top=f"seed = {seed}", tail=limit) for seed in range(4)]
    assert (
        max(one.finished[0].tpm.charged_ms for one in drawn) > mean.finished[0].tpm.charged_ms + 1
    )
    assert all(passes(mean, one) for one in drawn)
    worst = run(steps, algorithm="ecc", top='variance = "worst"', tail=limit)
    (failed,) = checks.failed(comparison.compare(mean, worst).checks)
    assert failed.name == "budget: charged time of all commands"


def test_a_program_that_changed_on_the_path_is_run_again(tmp_path):
    (tmp_path / "app").write_text("tpm2_createprimary -Q -G ecc\n")
    budget = '[[budgets]]\ncommand = "TPM2_CreatePrimary"\nmax_count = 1'
    path = write_script_study(tmp_path / "study.toml", f"sh {tmp_path}/app", tail=budget)
    study("run", path)
    (tmp_path / "app").write_text("tpm2_createprimary -Q -G ecc\n" * 2)
    assert "2, over the budget of 1" in study("run", path, status=1).stderr

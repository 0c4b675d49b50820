import json
import re

import pytest

from fixtures.cli import cli
from swtpm_timing.papers import energy_tables
from swtpm_timing.papers.energy_tables import APPLICATIONS, Comparison
from swtpm_timing.profiles import store
from swtpm_timing.scenarios import definition, runner


@pytest.mark.vm
def test_the_commands_that_differ_explain_the_whole_difference(lab, monkeypatch):
    rsa, ecc = energy_tables.run(lab, ["sealed-storage"])
    assert (rsa.paper_ms, ecc.paper_mj) == (29661, 11823)
    for one in (rsa, ecc):
        assert one.our_ms == pytest.approx(one.paper_ms, rel=0.1)
        explained_ms = sum(difference.more_ms for difference in one.differences) - one.residue_ms
        assert explained_ms == pytest.approx(one.our_ms - one.paper_ms)
        assert abs(one.residue_ms) < 0.02 * one.paper_ms
        counts = {d.command: (d.paper_count, d.our_count) for d in one.differences}
        assert (counts["TPM_Seal"], counts["TPM_LoadKey"]) == ((4, 4), (1, 1))
    monkeypatch.setattr(energy_tables, "run", lambda *_: [rsa, ecc])
    printed = cli("reproduce", "applications", "sealed-storage", "--json", in_process=True)
    assert [one["our_ms"] for one in json.loads(printed.stdout)["applications"]] == [
        rsa.our_ms,
        ecc.our_ms,
    ]


def test_the_weights_are_those_that_give_the_papers_own_means():
    published = store.figures("aaraj-zaurus")["table_3"]["applications"]
    theirs = [
        Comparison(name, f"zaurus-{kind}", 0, figures[kind][0], 0, figures[kind][1], [], 0, 0)
        for name, figures in published.items()
        for kind in ("rsa", "ecc")
    ]
    for ratio in energy_tables.mean_ratios(theirs).values():
        assert ratio["ours"] == pytest.approx(ratio["paper"], abs=0.005)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_each_scenario_has_the_parameters_and_phases_that_are_asked_for(name):
    scenario = definition.find(name)
    runner.plan(scenario, "zaurus-rsa", "1.2", APPLICATIONS[name].parameters)
    code = (scenario.folder / "scenario.py").read_text()
    assert all(
        re.search(rf'run\.(phase|setup)\("{phase}"', code) for phase in APPLICATIONS[name].phases
    )

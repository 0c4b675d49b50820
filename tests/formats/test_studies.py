"""The studies and results of release 0.1.0 still open, and are judged by their work."""

import json
import shutil
from pathlib import Path

import pytest

from fixtures.cli import study
from swtpm_timing import profiles
from swtpm_timing.studies import definition, store


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "names", list)  # Ranking every chip takes seconds.
    return shutil.copytree(Path(__file__).with_name("0.1.0") / "studies", tmp_path / "studies")


@pytest.mark.parametrize(
    ("name", "has_persona"), [("plain", False), ("persona", True), ("boot", False)]
)
def test_results_open_whole_and_pass_against_themselves(folder, name, has_persona):
    results = folder / f"{name}.results"
    loaded = store.load(results)
    assert definition.load(folder / f"{name}.toml").manifest.budgets == loaded.manifest.budgets
    _, timed = loaded.finished
    written = json.loads(timed.traces["guest"].with_name("cell.json").read_text())["result"]
    assert bool(timed.cell.options.persona) == has_persona
    for phase, was in zip(timed.result.phases, written["phases"], strict=True):
        assert (phase.name, phase.tpm.count) == (was["name"], was["tpm"]["count"])
        assert phase.tpm.charged_ms == was["tpm"]["charged_ms"]
        assert [unit.name for unit in phase.units] == [unit["name"] for unit in was["units"]]
    assert timed.result.metrics == written["metrics"]
    study("report", results, "-o", folder / "report.md")
    study("compare", results, results)


def test_an_old_result_is_judged_by_its_means_and_counts_a_retry_once(folder):
    """That release found this budget broken, since libtpms had TPM2_Create sent twice."""
    results = folder / "plain.results"
    compared = json.loads(study("compare", results, results, "--json").stdout)
    assert "1, within the budget of 1" in [check["detail"] for check in compared["checks"]]
    lines = store.load(results).finished[1].traces["guest"].read_text().splitlines()[1:]
    mean_ms = sum(one.get("mean_ms", one["charged_ms"]) for one in map(json.loads, lines))
    assert compared["changes"][0]["old_charged_ms"] == pytest.approx(mean_ms)


def test_a_result_without_the_persona_is_not_compared_with_today_s_default(folder):
    study("run", folder / "plain.toml", "-o", folder / "new")
    said = study("compare", folder / "plain.results", folder / "new", status=2).stderr
    assert "NEW ran with the chip's persona and OLD without it" in said
    assert "NEW with persona = false" in said


def test_a_study_runs_again_in_its_old_folder_and_deletes_nothing(folder):
    before = {path: path.read_bytes() for path in folder.glob("persona.results/cells/*/*")}
    study("run", folder / "persona.toml")
    assert {path: path.read_bytes() for path in before} == before

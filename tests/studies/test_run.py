import json

import pytest

from fixtures.cli import study
from fixtures.studies import CHIP, OTHER_CHIP, write_study
from swtpm_timing import profiles
from swtpm_timing.scenarios import runner
from swtpm_timing.studies import definition, store

pytestmark = pytest.mark.usefixtures("without_vms")


def totals(folder):
    return {run.cell.id: run.tpm.charged_ms for run in store.load(folder).finished}


def count_runs(monkeypatch, interrupt_at=None):
    calls, execute = [], runner.execute

    def counted(*arguments, **named):
        result = execute(*arguments, **named)
        calls.append(result)
        if len(calls) == interrupt_at:
            raise SystemExit(143)
        return result

    monkeypatch.setattr(runner, "execute", counted)
    return calls


def test_a_study_resumes_without_losing_or_repeating_a_cell(tmp_path, monkeypatch):
    path, folder = write_study(tmp_path), tmp_path / "study.results"
    calls = count_runs(monkeypatch, interrupt_at=3)
    with pytest.raises(SystemExit):
        study("run", path)
    assert len(list((folder / "cells").iterdir())) == 2
    assert "Only 2 of the study's 4 cells are finished" in study("report", folder).stdout

    said = study("run", path)
    assert len(calls) == 3 + 2
    assert "2 of 4 cells are finished" in said.stderr
    assert "[4/4] app (TPM 2.0) on" in said.stderr
    assert (folder / "report.html").exists()

    resumed = totals(folder)
    study("run", path, "--again")
    assert len(calls) == 5 + 4
    assert totals(folder) == resumed


def test_the_results_hold_what_a_rerun_needs(tmp_path):
    cells = json.loads(study("run", write_study(tmp_path, settings="seed = 5"), "--json").stdout)
    timed = [one for one in cells["cells"] if one["cell"]["profile"]]
    assert [one["cell"]["options"]["seed"] for one in timed] == [5, 6]
    assert timed[0]["cell"]["profile_digest"] == profiles.digest(profiles.find(CHIP))
    assert (timed[0]["image_digest"], timed[0]["accelerator"]) == ("5" * 64, "tcg")
    assert {"swtpm-timing", "swtpm", "libtpms", "QEMU", "libvirt"} <= timed[0]["versions"].keys()


def test_a_cell_that_fails_is_kept_apart_while_the_others_go_on(tmp_path):
    more = f"run.check(run.guest.profile != {CHIP!r}, 'too slow')"
    path = write_study(tmp_path, more, f'profiles = ["{CHIP}", "{OTHER_CHIP}"]\nrepeats = 1')
    said = study("run", path, "--junit", tmp_path / "junit.xml", status=1)
    assert "failed in phase use: too slow" in said.stderr
    assert "too slow" in (tmp_path / "junit.xml").read_text()
    results = store.load(tmp_path / "study.results")
    assert [run.cell.profile for run in results.finished] == [None, OTHER_CHIP]
    (failed,) = (tmp_path / "study.results/cells").glob("*.failed")
    assert (failed / "guest.trace.jsonl").exists()


def test_a_workload_that_fails_on_stock_swtpm_is_not_tried_again(tmp_path):
    said = study("run", write_study(tmp_path, "run.check(False, 'broken')"), status=1)
    assert "its other 3 cells are left out" in said.stderr
    assert len(list((tmp_path / "study.results/cells").iterdir())) == 1


def test_results_go_neither_among_other_files_nor_where_a_study_runs(tmp_path):
    path = write_study(tmp_path)
    assert "holds other files" in study("run", path, "-o", tmp_path, status=2).stderr
    assert "inside the scenario" in study("run", path, "-o", tmp_path / "app/out", status=2).stderr
    with store.opened(tmp_path / "busy", definition.load(path).manifest):
        assert (
            "another study is running"
            in study("run", path, "-o", tmp_path / "busy", status=1).stderr
        )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("study.json", '{"format": 2}', "format 2 is newer"),
        ("study.json", "[" * 100_000, "not a study's result"),
        ("cells/*/cell.json", '{"format": 1}', "cell.json: not a study's result"),
        ("cells/*/guest.trace.jsonl", None, "commands are missing"),
    ],
    ids=["newer", "nested", "cell", "trace"],
)
def test_damaged_results_are_refused_by_name(results_of, file, content, message):
    folder = results_of(settings="repeats = 1")
    path = next(folder.glob(file))
    path.write_text(content or path.read_text().partition("\n")[0] + "\n")
    assert message in study("report", folder, status=2).stderr


@pytest.mark.parametrize("name", ["my chip", "intel-ptt"])
def test_a_profile_may_be_a_file_and_the_results_keep_it(without_vms, tmp_path, name):
    own = tmp_path / f"{name}.toml"
    own.write_text(
        f'format = 1\nextends = "{CHIP}"\n[[commands]]\ncommand = "TPM2_GetRandom"\n'
        'in_bytes = 12\nout_bytes = 28\ntime_ms = 500\nbasis = "assumed"\nsource = "a test"\n'
    )
    study("run", write_study(tmp_path, settings=f'profiles = ["{own.name}"]\nrepeats = 1'))
    own.unlink()
    report = json.loads(study("report", tmp_path / "study.results", "--format", "json").stdout)
    (section,) = report["workloads"]
    _, timed = section["series"]
    random = next(row for row in timed["tpm"]["commands"] if row["command"] == "TPM2_GetRandom")
    assert timed["profile"] == name
    assert random["charged_ms"] == pytest.approx(1500, abs=15)
    assert section["ranking"][-1]["profile"] == name
    assert not any("has changed" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"trusted"', '"Trusted"', "Invalid enum value"), ('"repeat": 1', '"repeat": 2', "not the")],
)
def test_an_edited_result_is_refused(results_of, old, new, message):
    folder = results_of(settings="repeats = 1")
    path = min(folder.glob("cells/*/cell.json"))
    path.write_text(path.read_text().replace(old, new))
    assert message in study("report", folder, status=2).stderr

"""Running a study again reuses only what is unchanged, and loses and leaks nothing."""

import os
import pwd
import stat

import pytest

from fixtures.cli import cli, study
from fixtures.studies import CHIP, IMAGE, write_script_study, write_study
from swtpm_timing.scenarios import definition as scenarios
from swtpm_timing.scenarios import runner
from swtpm_timing.studies import definition, execution, store

pytestmark = pytest.mark.usefixtures("without_vms")

IS_SELF_CONTAINED = scenarios.Scenario.is_self_contained


def stored(folder):
    return {path: path.read_bytes() for path in folder.glob("cells/" + "?" * 16 + "/*")}


def cells_run(path):
    return study("run", path).stderr.count(": done")


def test_a_cell_runs_again_when_anything_that_it_ran_has_changed(tmp_path, monkeypatch):
    (tmp_path / "chip.toml").write_text(f'format = 1\nextends = "{CHIP}"\n')
    path = write_study(tmp_path, settings='repeats = 1\nprofiles = ["chip.toml"]')
    assert (cells_run(path), cells_run(path)) == (2, 0)
    monkeypatch.setenv(IMAGE, "6" * 64)
    assert cells_run(path) == 2
    monkeypatch.setattr(execution, "_installed", lambda: "another swtpm, or another release")
    assert cells_run(path) == 2
    (tmp_path / "app/files").mkdir()
    (tmp_path / "app/files/page.md").touch()
    assert cells_run(path) == 2
    with (tmp_path / "chip.toml").open("a") as file:
        file.write("inflated_ms = 3\n")  # which a profile's digest leaves out
    assert (cells_run(path), cells_run(path)) == (1, 0)


def test_the_installed_software_is_known_by_its_files(monkeypatch):
    digest, before = execution._installed.__wrapped__, execution._installed()
    file_digest = execution.file_digest
    for name in ("libtpms", "libcrypto", "bin/swtpm", "qemu-system"):
        monkeypatch.setattr(
            execution, "file_digest", lambda p, n=name: n in str(p) or file_digest(p)
        )
        assert digest() != before, name


def test_a_user_s_python_may_read_anything_and_is_never_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(scenarios.Scenario, "is_self_contained", IS_SELF_CONTAINED)
    path = write_study(tmp_path, settings="repeats = 1")
    assert (cells_run(path), cells_run(path)) == (2, 2)
    assert scenarios.find("sealed-storage").is_self_contained


@pytest.mark.parametrize("how", ["", "--again", "--again --jobs 2", "--cell {}"])
def test_a_failed_rerun_keeps_the_results_but_no_gate_passes_on_them(tmp_path, how):
    path = write_script_study(tmp_path / "s.toml", f"test ! -e {tmp_path}/bad; tpm2_getrandom 4")
    folder = tmp_path / "s.results"
    study("run", path)
    before, timed = stored(folder), definition.load(path).manifest.cells[1]
    (tmp_path / "bad").touch()
    cli("study", "run", path, *how.format(timed.id).split(), status=1, in_process="jobs" not in how)
    assert stored(folder) == before
    assert len(store.load(folder).finished) == 2
    study("compare", folder, folder, status=1)
    (tmp_path / "bad").unlink()
    study("run", path)
    assert sorted(one.suffix for one in (folder / "cells").iterdir()) == ["", ""]


def test_a_run_that_was_killed_while_it_replaced_a_cell_loses_nothing(tmp_path):
    path, folder = write_study(tmp_path, settings="repeats = 1"), tmp_path / "study.results"
    study("run", path)
    before, cell = stored(folder), next((folder / "cells").iterdir())
    cell.rename(cell.with_suffix(".old"))
    assert cells_run(path) == 0
    assert stored(folder) == before


def test_what_a_study_keeps_is_for_its_user_alone(tmp_path, monkeypatch):
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    monkeypatch.setenv("SUDO_UID", str(user.pw_uid))
    keep = 'keep_files = ["key"]\nkeep_output = true'
    study("run", write_script_study(tmp_path / "s.toml", "tpm2_getrandom 8 >key", tail=keep))
    kept = [*(tmp_path / "s.results/cells").rglob("*"), tmp_path / "s.results/report.html"]
    assert {"kept.key", "output.log", "guest.trace.jsonl"} <= {path.name for path in kept}
    for path in kept:
        assert (stat.S_IMODE(path.stat().st_mode) & 0o77, path.stat().st_uid) == (0, user.pw_uid)


def test_what_a_scenario_keeps_is_private(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/guest.trace.jsonl").touch(0o644)
    plan = list(definition.load(write_study(tmp_path)).plans.values())[1]
    with execution.temporary_lab() as lab:
        runner.execute(lab, plan, keep=tmp_path / "logs")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "logs").iterdir()}
    assert modes == {
        f"guest.{name}": 0o600 for name in ("trace.jsonl", "console.log", "packages.txt")
    }

"""Several cells at once."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from fixtures.cli import cli, swtpm_timing
from swtpm_timing.studies import store

STUDY = """
format = 1
profiles = ["intel-ptt"]
repeats = 2
[scenarios.app]
vm = false
command = '''{command}'''
"""
# Each cell goes on only when four have come this far.
TOGETHER = """
tpm2 createprimary -Q -G ecc; tpm2 getrandom 8
touch {folder}/$$
until [ $(ls {folder} | wc -l) -ge 4 ]; do sleep 0.05; done
"""


def test_cells_overlap_and_are_charged_the_same(tmp_path):
    (tmp_path / "seen").mkdir()
    path = tmp_path / "study.toml"
    path.write_text(STUDY.format(command=TOGETHER.format(folder=tmp_path / "seen")))
    said = cli("study", "run", path, "--jobs", "4", "-o", tmp_path / "four").stdout
    assert "Up to 4 cells ran at once" in said
    assert "at once" not in cli("study", "run", path, "-o", tmp_path / "one").stdout
    one, four = (store.load(tmp_path / name).finished for name in ("one", "four"))
    assert [run.tpm.charged_ms for run in one] == [run.tpm.charged_ms for run in four]
    assert one[1].tpm.charged_ms > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_job_outlives_the_study(tmp_path, number):
    path = tmp_path / "study.toml"
    path.write_text(STUDY.format(command=f"touch {tmp_path}/$$.began; sleep 3; false"))
    with subprocess.Popen(swtpm_timing("study", "run", path, "--jobs", "2")) as process:
        while len(list(tmp_path.glob("*.began"))) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        started = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, number)
    _, alive = psutil.wait_procs(started, timeout=20)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
    assert not list(tmp_path.glob("study.results/cells/*/cell.json"))

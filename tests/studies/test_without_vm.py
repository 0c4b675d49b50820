"""Studies whose application has `vm = false`."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from fixtures.cli import cli, study, swtpm_timing
from swtpm_timing.studies import store

CHIP = "infineon-slb9670"
SCRIPT = """
echo changed >>data
tpm-phase unlock
for _ in $(seq "$ROUNDS"); do tpm2_readpublic -Q -c primary.ctx; done
tpm-phase --baseline rest
tpm2_getrandom 4 >/dev/null
"""


def write(folder, table, top=""):
    (folder / "script").write_text(SCRIPT)
    (folder / "data").write_text("")
    (folder / "study.toml").write_text(
        f'format = 1\nprofiles = ["{CHIP}"]\nrepeats = 1\nmode = "account"\n{top}\n'
        f'[scenarios.app]\nvm = false\nfiles = ["script", "data"]\n{table}\n'
    )
    return folder / "study.toml"


def test_it_has_phases_prepare_parameters_and_budgets_and_needs_no_vm(tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    for name in (
        "swtpm",
        "sh",
        "env",
        "mkdir",
        "mkfifo",
        "seq",
        "head",
        "sleep",
        "tpm2_createprimary",
        "tpm2_readpublic",
        "tpm2_getrandom",
    ):
        (programs / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(programs))
    table = f"""
        command = "sh -e script"
        prepare = "tpm2_createprimary -G ecc -c primary.ctx; sleep 600 & echo $! >>{tmp_path}/pids"
        parameters.ROUNDS = [1, 3]
        [[budgets]]
        command = "TPM2_ReadPublic"
        max_count = 2
    """
    report = json.loads(cli("study", "run", write(tmp_path, table), "--json", status=1).stdout)
    assert sorted(check["verdict"] for check in report["checks"] if "ReadPublic" in str(check)) == [
        "failed",
        "passed",
    ]
    runs = store.load(tmp_path / "study.results").finished
    assert [run.cell.profile for run in runs] == [None, CHIP, None, CHIP]
    for run in runs[1::2]:
        counts = {row.command: row.count for row in run.result.phase("unlock").tpm.commands}
        assert counts["TPM2_ReadPublic"] == run.cell.workload.parameters["ROUNDS"]
        assert (run.tpm.count, run.result.phase("main").tpm.count) == (sum(counts.values()), 0)
        assert "QEMU" not in run.outcome.versions
    assert (tmp_path / "data").read_text() == ""
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("table", "top", "cause"),
    [
        ('command = "echo last words; exit 3"', "", "status 3\n    last words"),
        ('command = "sleep 60"', "timeout_s = 1", "did not end within 1 s"),
        (
            'command = "true"\nprepare = "echo why >&2; false"',
            "",
            "`prepare` ended with status 1\n    why",
        ),
    ],
)
def test_a_failure_is_the_cells(tmp_path, table, top, cause):
    study("run", write(tmp_path, table, top), status=1)
    (failure,) = store.load(tmp_path / "study.results").failures.values()
    assert cause in failure


def test_what_only_a_vm_has_is_refused(tmp_path):
    path = write(tmp_path, 'command = "true"\npackages = ["clevis"]')
    assert "packages: is for a VM" in study("run", path, status=2).stderr


def test_the_tls_example_runs_as_shipped(tmp_path):
    study("run", Path(__file__).parents[2] / "examples/tls-server/study.toml", "-o", tmp_path)
    _stock, timed = store.load(tmp_path).finished
    assert "TPM2_Sign" in [row.command for row in timed.result.phase("handshake").tpm.commands]


def test_a_cell_can_be_kept_run_alone_and_opened_in_a_shell(tmp_path):
    table = f"""
        command = "seq 5000; echo $N >made; test -e {tmp_path}/mended"
        parameters.N = 7
        keep_output = true
        keep_files = ["made"]
    """
    path = write(tmp_path, table)
    stock, timed = (
        one["id"] for one in json.loads(study("run", path, "--dry-run", "--json").stdout)
    )
    assert f"    5000\n==> Its logs are in {tmp_path}" in study("run", path, status=1).stderr
    cells = tmp_path / "study.results/cells"
    assert len((cells / f"{stock}.failed/output.log").read_text().split()) == 5000
    (tmp_path / "mended").touch()
    study("run", path, "--cell", timed[:8])
    assert sorted(one.name for one in cells.iterdir()) == sorted([f"{stock}.failed", timed])
    assert (cells / timed / "kept.made").read_text() == "7\n"
    assert (cells / timed / "output.log").exists()
    line = swtpm_timing("study", "run", path, "--cell", timed, "--shell")
    typed = "echo $N; ls; tpm2_getcap pcrs | head -n 1; exit 4"
    done = subprocess.run(line, input=typed, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (4, "7\ndata\nscript\nselected-pcrs:\n")

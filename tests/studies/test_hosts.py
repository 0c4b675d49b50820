import shlex
import sys
from pathlib import Path

from fixtures.cli import study
from fixtures.studies import IMAGE, PROGRAM, write_study
from swtpm_timing.studies import store


def inventory(folder, **hosts):
    """Hosts on this machine. Each logs the folder it is given, and first runs a line of its own."""
    lines = []
    for name, first in hosts.items():
        program = folder / name
        program.write_text(
            f'#!/bin/sh\necho "$5" >>"$0.log"\n{first}\n'
            f'exec {shlex.join([sys.executable, "-P", str(PROGRAM)])} "$@"\n'
        )
        program.chmod(0o755)
        lines.append(f"{name} swtpm_timing_command={program}")
    shared = ["[all:vars]", "ansible_connection=local", "ansible_pipelining=true"]
    path = folder / "hosts.ini"
    path.write_text("\n".join([*lines, *shared, f"ansible_python_interpreter={sys.executable}\n"]))
    return path


def totals(folder):
    return {run.cell.id: run.tpm.charged_ms for run in store.load(folder).finished}


def test_a_lost_host_s_cell_runs_elsewhere_and_the_results_are_as_from_one(tmp_path, results_of):
    # `steady` holds its first cell until `frail` has done one, and has died in its second.
    hosts = inventory(
        tmp_path,
        frail=f'[ "$(wc -l <"$0.log")" = 1 ] || {{ touch {tmp_path}/lost; kill -9 $PPID $$; }}',
        steady=f"for _ in $(seq 600); do [ -e {tmp_path}/lost ] || sleep 0.5; done",
    )
    path = write_study(tmp_path / "my {{ study }}")
    said = study("run", path, "--inventory", hosts, "-o", tmp_path / "merged")

    assert "Lost the host frail" in said.stderr
    assert "ran on frail and steady" in said.stdout
    ran_at = sorted(run.outcome.host for run in store.load(tmp_path / "merged").finished)
    assert ran_at == ["frail", "steady", "steady", "steady"]
    assert totals(tmp_path / "merged") == totals(results_of())
    used = {line for log in tmp_path.glob("*.log") for line in log.read_text().splitlines()}
    assert len(used) == 2
    assert not any(Path(folder).exists() for folder in used)


def test_a_host_s_cells_are_reused_only_while_its_software_is_unchanged(tmp_path, without_vms):
    path = write_study(tmp_path, settings="repeats = 1")
    for first, count in (("", 2), ("", 0), (f"export {IMAGE}=6; [ $2 = fingerprints ] || exit", 0)):
        hosts = inventory(tmp_path, far=first)
        said = study("run", path, "--inventory", hosts, status=1 if first else 0).stderr
        assert said.count(": done") == count
    assert "every host is lost; run this again for the 2 cells left" in said
    assert len(store.load(tmp_path / "study.results").finished) == 2


def test_a_study_whose_hosts_are_all_lost_says_why(tmp_path):
    hosts = inventory(tmp_path, bare="echo no QEMU here >&2; exit 1")
    said = study("run", write_study(tmp_path), "--inventory", hosts, status=1)
    assert "no QEMU here" in said.stderr
    assert "every host is lost; run this again for the 4 cells left" in said.stderr


def test_an_inventory_without_hosts_is_refused(tmp_path):
    (tmp_path / "hosts.ini").write_text("[workers]\n")
    said = study("run", write_study(tmp_path), "--inventory", tmp_path / "hosts.ini", status=2)
    assert "names no host" in said.stderr

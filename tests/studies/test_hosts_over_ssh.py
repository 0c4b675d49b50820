import json
import subprocess
import sys

import pytest

from fixtures.cli import study
from fixtures.studies import PROGRAM, write_study
from swtpm_timing.studies import definition, store

pytestmark = pytest.mark.vm


def test_a_host_gets_the_files_and_returns_the_cells_over_ssh(ansible_host, tmp_path):
    """The host is a guest, which cannot run VMs: it hands back cells that were run here."""
    path = write_study(tmp_path / "my study", settings="repeats = 1")
    cells = [cell.id for cell in definition.load(path).manifest.cells]
    guest, host = ansible_host
    for cell in cells:
        command = [sys.executable, "-P", PROGRAM, "study", "cell", path, cell, tmp_path]
        subprocess.run(command, check=True)
        guest.write(f"/root/{cell}.zip", (tmp_path / "answer").read_bytes())
    program = "/usr/local/bin/swtpm-timing"
    guest.write(program, b'#!/bin/sh\ncp "$3" /root/study.toml && cp /root/$4.zip $5/answer\n')
    guest.run(f"chmod +x {program}")
    (tmp_path / "hosts.json").write_text(json.dumps({"all": {"hosts": {"rack": host}}}))
    study("run", path, "--inventory", tmp_path / "hosts.json", "-o", tmp_path / "results")

    assert guest.read("/root/study.toml") == path.read_bytes()
    assert "swtpm-timing" not in guest.run("ls /var/tmp")
    assert [run.outcome.host for run in store.load(tmp_path / "results").finished] == ["rack"] * 2

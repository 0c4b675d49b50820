"""`0.1.0/exec-state` is a folder of `exec --state`, with a word sealed to PCRs 0 and 7."""

import shutil
from pathlib import Path

from fixtures.cli import cli


def test_a_state_folder_of_0_1_0_unseals_in_every_run(tmp_path):
    state = shutil.copytree(Path(__file__).with_name("0.1.0") / "exec-state", tmp_path / "state")
    flags = ("--tpm", "--profile", "infineon-slb9670", "--mode", "account", "--state", state)
    for _ in range(2):
        done = cli("exec", *flags, "--", "tpm2_unseal", "-c", "0x81000010", "-p", "pcr:sha256:0,7")
        assert done.stdout == "sample\n"

"""Nothing that an application without a VM starts outlives its study."""

import subprocess

import psutil
import pytest

from fixtures.cli import swtpm_timing
from fixtures.virsh import eventually


@pytest.mark.parametrize("is_killed", [False, True])
def test_daemons_end_with_the_study(tmp_path, is_killed):
    pids, ready = tmp_path / "pids", tmp_path / "ready"
    daemon = f"(setsid env -i sleep 600 </dev/null >/dev/null 2>&1 & echo $! >>{pids})"
    end = f"echo $$ >>{pids}; touch {ready}; exec sleep 600" if is_killed else "true"
    (tmp_path / "s.toml").write_text(
        'format = 1\nprofiles = ["instant"]\nrepeats = 1\n[scenarios.app]\nvm = false\n'
        f"prepare = '{daemon}'\n"
        f"command = 'set -e; kill -0 $(tail -n 1 {pids}); {daemon}; tpm2_pcrreset 16; {end}'\n"
    )
    with subprocess.Popen(swtpm_timing("study", "run", tmp_path / "s.toml")) as process:
        if is_killed:
            eventually(ready.exists)
            process.kill()
    assert process.returncode == (-9 if is_killed else 0)
    started = list(map(int, pids.read_text().split()))
    assert len(started) >= 3
    eventually(lambda: not any(map(psutil.pid_exists, started)))

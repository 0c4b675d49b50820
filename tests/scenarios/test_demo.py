import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fixtures.cli import cli
from interfaces.printed import assert_fields
from swtpm_timing.guests import cache
from swtpm_timing.options import Options
from swtpm_timing.scenarios import runner
from swtpm_timing.virt.metadata import BUS_MS

pytestmark = pytest.mark.vm


class Demo:
    """A running demo, and every process that was seen below it."""

    def __init__(self, **environment):
        self.process = psutil.Popen(
            ["env", "--default-signal", "swtpm-timing", "demo"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
            start_new_session=True,
        )
        self.seen = {}

    def watch(self, until=None):
        """Return when a process's command line has the text `until`, or the demo has ended."""
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            for child in self.process.children(recursive=True):
                with suppress(psutil.Error):
                    self.seen[child] = " ".join(child.cmdline()) or self.seen.get(child, "")
            if until and any(until in line for line in self.seen.values()):
                return
            time.sleep(0.2)
        assert not until, self.process.communicate(timeout=1)

    def finish(self):
        self.watch()
        stdout, stderr = self.process.communicate(timeout=1)
        assert "Traceback" not in stderr
        assert [line for child, line in self.seen.items() if is_alive(child)] == []
        folders = re.findall(r"/tmp/swtpm-\w+-\w+", " ".join(self.seen.values()))
        assert folders
        assert [folder for folder in folders if Path(folder).exists()] == []
        return stdout

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.usefixtures("saved_guest")
def test_the_demo_sets_the_chip_beside_stock():
    demo = Demo()
    table = demo.finish()
    assert demo.process.returncode == 0
    assert "changed-program was refused" in table
    assert "`instant`" in table
    assert "TPM2_Startup" not in table  # The service did not send it.
    promised, saved = (
        float(re.search(rf"{one}\s+([\d.]+)\s+s", table)[1])
        for one in (r"save\s+about", "That saved")
    )
    assert saved == pytest.approx(promised, rel=0.25)
    for command, at_least_ms in (("TPM_Seal", 150), ("TPM_Unseal", 300)):
        row = re.search(rf"^{command} +4 +(\S+) +(\S+) +(\S+)", table, re.MULTILINE)
        stock, timed, charged = map(float, row.groups())
        assert charged > at_least_ms
        assert timed >= charged - BUS_MS["qemu"] - 0.1  # both are rounded
        assert stock > 0


def test_the_json_of_the_demo_and_of_a_scenario(run_scenario, monkeypatch):
    options = Options(mode="account", persona=False)  # A persona would need a boot of its own.
    result = run_scenario("sealed-storage", "infineon-slb9670", options=options)
    monkeypatch.setattr(runner, "execute", lambda *_, **__: result)
    both = json.loads(cli("demo", "--json", in_process=True).stdout)
    assert both["stock"]["tpm"]["count"] == both["timed"]["tpm"]["count"] == result.tpm.count
    printed = cli("scenario", "run", "sealed-storage", "--json", in_process=True)
    assert_fields("scenario run", json.loads(printed.stdout))


@pytest.mark.parametrize(
    ("cached", "stage"),
    [
        ((), "/usr/lib/apt/methods/"),
        (("bootstrap-*",), "ansible-playbook"),
        (("image-*", "accelerator-*"), "guest=sealed-storage"),
        (None, "create-key"),
    ],
    ids=["mmdebstrap", "ansible", "boot", "scenario"],
)
@pytest.mark.usefixtures("saved_guest")
def test_ctrl_c_leaves_nothing_behind(tmp_path, cached, stage):
    entries = tmp_path / "entries"
    entries.mkdir()
    for pattern in cached or ():
        for entry in (cache.folder() / "entries").glob(pattern):
            if not entry.suffix:
                (entries / entry.name).symlink_to(entry)
    before = set(entries.iterdir())
    demo = Demo() if cached is None else Demo(**{cache.VARIABLE: str(tmp_path)})
    demo.watch(until=stage)
    demo.press_ctrl_c()
    assert demo.finish() == ""
    assert demo.process.returncode != 0
    assert {path.suffix for path in set(entries.iterdir()) - before} <= {".lock"}

"""CI runs neither the chroots nor the benchmarks, but sees that they can start."""

import re
import subprocess
import sys

from docs.manual import PAGES, ROOT
from swtpm_timing.tpm import swtpm
from tools.bench import c_client


def test_the_manual_names_only_chroots_that_exist():
    spans = " ".join(span for page in PAGES for span in page.inline_code)
    named = set(re.findall(r"\./run chroot ([\w-]+)", spans))
    shown = subprocess.check_output([sys.executable, "-m", "tools.chroots", "--help"], cwd=ROOT)
    assert {"sid"} <= named <= set(re.findall(r"(?m)^  (\S+)  ", shown.decode()))


def test_the_benchmarks_client_builds_and_times_a_tpm():
    with swtpm.started("2.0") as stock, c_client.built() as client:
        (round_trips_ms,) = client("idle", 0, 1, 3, [stock])
    assert len(round_trips_ms) == 3
    assert min(round_trips_ms) > 0

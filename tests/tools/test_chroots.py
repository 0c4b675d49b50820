import re
import subprocess
import sys

from docs.manual import PAGES, ROOT


def test_the_manual_names_only_commands_that_exist():
    spans = " ".join(span for page in PAGES for span in page.inline_code)
    named = set(re.findall(r"\./run chroot ([\w-]+)", spans))
    shown = subprocess.check_output([sys.executable, "-m", "tools.chroots", "--help"], cwd=ROOT)
    assert {"sid"} <= named <= set(re.findall(r"(?m)^  (\S+)  ", shown.decode()))

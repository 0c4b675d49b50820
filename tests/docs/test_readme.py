"""The README's commands work, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2]


def test_the_steps_without_a_vm(tmp_path):
    section = (SOURCE / "README.md").read_text().partition("## Without a VM")[2]
    (tmp_path / ".venv").symlink_to(sys.prefix)
    script = section.split("```")[1].replace("\nkill ", "\ntrap - EXIT; kill ")
    done = subprocess.run(
        ["bash", "-ec", f"trap 'kill $(cat pid)' EXIT\n{script}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"TPM2_CreatePrimary +1 +0 +\d\d\d\.\d", done.stdout)
    assert "nuvoton-npct75x" in done.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = [SOURCE / "README.md", *SOURCE.glob("docs/*.md"), *SOURCE.glob("scenarios/*/*.md")]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(SOURCE)}: {path}#{anchor}")
    assert broken == []

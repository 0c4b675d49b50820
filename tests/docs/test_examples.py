"""Follows each page as a reader would: its blocks in order, in one shell, in a scratch folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from docs.manual import PAGES, ROOT
from fixtures.virsh import defined, virsh
from swtpm_timing import profiles
from swtpm_timing.scenarios import application
from swtpm_timing.studies import definition
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Tpm2, storage
from swtpm_timing.virt.lab import Lab

# What the pages print, in part.
PRINTED = {
    "README.md": ["infineon-slb9670"],
    "docs/exec.md": ["TPM2_ContextSave", "nuvoton-npct75x"],
    "docs/personas.md": ["lacks the curve p384", "is infineon-slb9665-5.63"],
    "docs/faults.md": ['"fault":"stall"'],
    "docs/libvirt.md": ['"live": true'],
    "docs/pytest.md": ["2 passed"],
}

# The tests may be root. So they run only what is known to stay in the scratch folder, a lab or the
# cache of images, with or without `sudo`.
HARMLESS = re.compile(
    r"""swtpm-timing\ (attach|data-dir|detach|doctor|exec|image|lab|profiles|reproduce|run|scenario
                      |status|study|top|trace|--\w+)\b
    | virsh\ (define|start)\ (examples/)?myvm
    | (cat|cd|echo|grep|kill|mktemp|pytest|swtpm_ioctl|tpm2_\w+)\ """,
    re.VERBOSE,
)
PRELUDE = 'set -eo pipefail; sudo() { "$@"; }; set -x'


def own_blocks(page):
    return [block for block in page.blocks if not page.in_a_tutorial(block)]


def to_run(block):
    return [command for command in block.commands if not command.elsewhere]


def calls(page):
    return [call for block in own_blocks(page) for one in to_run(block) for call in one.calls]


def needs_root(page):
    return any(call[0] in ("sudo", "virsh") or "scenario" in call[1:2] for call in calls(page))


def script(page):
    lines = [PRELUDE]
    for block in own_blocks(page):
        if block.file:
            content = block.content
            if block.file.endswith("/scenario.toml"):  # to share the studies' saved guest
                content = f'name = "{application.NAME}"\n{content}'
            lines.append(f"install -D /dev/stdin {block.file} <<'END'\n{content}END")
        elif block.language == "python":
            lines.append(f"python -c {shlex.quote(block.content)}")
        lines += [command.text for command in to_run(block)]
    return "\n".join(lines)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    with swtpm.started("2.0", profiles.find("infineon-slb9670")) as tpm:
        Tpm2(tpm.connection).create_primary(storage("ECC-NIST_P256"))
        return shutil.copy(tpm.trace.path, tmp_path_factory.mktemp("docs") / "run.jsonl")


@pytest.fixture
def folder(trace):
    """What the pages take the reader to have. The path is short, for the sockets below it."""
    with tempfile.TemporaryDirectory(prefix="docs-", dir="/tmp") as name:
        folder = Path(name)
        (folder / ".venv").symlink_to(sys.prefix)
        shutil.copy(trace, folder)
        shutil.copytree(ROOT / "examples", folder / "examples")
        shutil.copytree(Path(__file__).with_name("algtest-out"), folder / "algtest-out")
        yield folder
        for process in psutil.process_iter(["cmdline"]):  # daemons of a page that failed
            if f"dir={folder}" in " ".join(process.info["cmdline"] or ()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.vm] * needs_root(page))
        for page in PAGES
        if script(page) != PRELUDE
    ],
)
def test_the_page_runs_as_printed(page, folder, request):
    for call in calls(page):
        line = shlex.join(call).removeprefix("sudo ").removeprefix(".venv/bin/")
        harmless = HARMLESS.match(line) and "qemu:///" not in line
        assert harmless, f"add this to HARMLESS, or to elsewhere.toml: {line}"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(folder),
        "SWTPM_TIMING_LAB": str(folder / "lab"),
        "LIBVIRT_DEFAULT_URI": "test:///default",
    }
    with ExitStack() as stack:
        if any("myvm" in call for call in calls(page)):
            lab = request.getfixturevalue("lab")
            if any("examples/myvm.xml" in call for call in calls(page)):
                stack.callback(virsh, lab, "undefine", "myvm")
                stack.callback(virsh, lab, "destroy", "myvm")
            else:
                stack.enter_context(defined(lab, tpm="2.0", name="myvm"))
            stack.callback(Lab(folder / "lab").down)
            environment["LIBVIRT_DEFAULT_URI"] = lab.uri
        # Not a pipe, which a daemon would hold open.
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        output = stack.enter_context(tempfile.TemporaryFile("w+"))
        status = subprocess.call(
            ["bash", "-c", script(page)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            timeout=900,
        )
        log.seek(0)
        output.seek(0)
        printed = output.read()
        assert status == 0, f"{printed}\n{log.read()}"
    assert [text for text in PRINTED.get(page.name, ()) if text not in printed] == []


STUDY = """format = 1
profiles = ["infineon-slb9670-7.85"]
[scenarios.app]
command = "true"
"""


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(block.content, id=f"{page.name}#{block.section}")
        for page in PAGES
        for block in own_blocks(page)
        # A scenario's file is read when its page runs it.
        if block.language == "toml" and not (block.file or "").endswith("/scenario.toml")
    ],
)
def test_a_profile_or_study_loads(content, tmp_path):
    path, keys = tmp_path / "example.toml", tomllib.loads(content)
    path.write_text(content if "format" in keys else STUDY + content)
    for table in keys.get("scenarios", {}).values():
        if "image" in table:  # tests/boots runs a real one
            boot_sector = b"\xeb".ljust(510, b"\0") + b"\x55\xaa"
            (tmp_path / table["image"]).write_bytes(boot_sector.ljust(1 << 20, b"\0"))
    if "scenarios" in keys or "format" not in keys:
        assert definition.load(path).manifest.cells
    else:
        assert profiles.load(str(path)).name == "example"

import os
import shlex
import sys
from pathlib import Path

import click
import pytest

from fixtures.cli import swtpm_timing
from fixtures.virsh import run, succeed
from swtpm_timing import cli
from swtpm_timing.cli import plumbing

COMPLETE = """
source <(swtpm-timing completion bash)
COMP_WORDS=(swtpm-timing "$@") COMP_CWORD=$#
export PYTHONPROFILEIMPORTTIME=1
_swtpm_timing_completion swtpm-timing
printf '%s\\n' "${COMPREPLY[@]}"
"""


def shown(page):
    environment = os.environ | {"MANWIDTH": "500", "LC_ALL": "C.UTF-8"}
    done = run("man", "--warnings", "-l", "-", input=page, env=environment)
    assert done.stderr == ""
    return succeed(done)


def test_the_page_has_the_commands_and_their_options():
    text = shown(succeed(run(*swtpm_timing("man"))))
    for name in cli.program.list_commands(click.Context(cli.program)):
        assert f"swtpm-timing {name} [OPTIONS]" in text
    assert "swtpm-timing libvirt uninstall [OPTIONS]" in text
    assert "--keep-hook" in text
    assert "study cell" not in text


def test_help_stays_text_in_the_page():
    text = ".so /etc/passwd\n'quoted' \\fB \"é\" --flag"
    group = click.Group(help="Do it.", commands={"one": click.Command("one", help=text)})
    assert text.replace("\n", " ") in " ".join(shown(plumbing.man_page(group, "1")).split())


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("d", ["data-dir", "demo", "detach", "doctor"]),
        ("study c", ["compare"]),
        ("attach vm --profile insta", ["instant"]),
        ("run --extension ora", ["oracle"]),
        ("scenario run se", ["sealed-storage"]),
        ("attach -c test:///default t", ["test"]),
    ],
)
def test_bash_completes_without_loading_heavy_libraries(typed, offered):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = run("bash", "-c", COMPLETE, "bash", *shlex.split(typed), env=environment)
    assert succeed(done).split() == offered
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"ansible_runner", "matplotlib", "numpy"}

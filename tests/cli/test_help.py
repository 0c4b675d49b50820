"""--help groups the commands by task, and cuts no summary short."""

import re

import click
import pytest

from fixtures.cli import cli
from swtpm_timing.cli import TASKS, program


def groups(group=program, words=()):
    yield words
    context = click.Context(group)
    for name in group.list_commands(context):
        if isinstance(command := group.get_command(context, name), click.Group):
            yield from groups(command, (*words, name))


def test_commands_are_listed_by_task_with_the_plumbing_last():
    shown = cli("--help").stdout
    headings = re.findall(r"^(\w+):$", shown, re.MULTILINE)
    assert headings == ["Options", "Programs", "VMs", "Analysis", "Chips", "Plumbing"]
    for commands in TASKS.values():
        for name, (_, summary) in commands.items():
            assert re.search(rf"^  {name} +{re.escape(summary)}$", shown, re.MULTILINE)


@pytest.mark.parametrize("words", list(groups()), ids=" ".join)
def test_no_summary_is_cut_short(words):
    listing = cli(*words, "--help", in_process=True).stdout.partition("--help")[2]
    assert "..." not in listing

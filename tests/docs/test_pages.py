"""What can be checked without running the manual: links, command lines and XML."""

import re
import subprocess
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import click
import pytest

from docs.manual import ELSEWHERE, PAGES, ROOT, SHELL, Page, commands_in
from swtpm_timing import cli, profiles
from swtpm_timing.errors import InputError
from swtpm_timing.scenarios import definition
from swtpm_timing.virt import metadata, namespaces

each_page = pytest.mark.parametrize("page", PAGES, ids=repr)
NO_COMMANDS = ("swtpm-timing extension state 1",)  # a format's footer
SCHEMA = ROOT / "swtpm-timing-plugin/libvirt/timing.rng"

# The first five are run or loaded. The others hold nothing that could be run.
LANGUAGES = (*SHELL, "python", "toml", "xml", "ini", "json", "text")


def leads_somewhere(link, start):
    parts = urlsplit(link)
    target = (start.parent / unquote(parts.path)).resolve() if parts.path else start
    return target.exists() and (not parts.fragment or parts.fragment in Page(target).anchors)


@each_page
def test_every_link_leads_somewhere(page):
    links = [link for link in page.links if not urlsplit(link).scheme]
    assert [link for link in links if not leads_somewhere(link, page.path)] == []


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES if page.name.startswith("docs/")} <= set(PAGES[0].links)


def test_every_page_that_the_code_names_exists():
    folders = ("ansible", "examples", "profiles", "swtpm-timing-plugin", "tools")
    search = ["grep", "-rhoIE", r"\bdocs/[a-z-]+\.md(#[a-z0-9-]+)?", *folders]
    named = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    assert {link for link in named if not leads_somewhere(link, ROOT / "README.md")} == set()


@each_page
def test_no_block_escapes_the_tests(page):
    for block in page.blocks:
        assert block.language in LANGUAGES, block.content
        if block.language == "text":
            assert not re.search(r"^(\$|sudo|swtpm-timing|\./run) ", block.content, re.MULTILINE)


def test_what_is_run_elsewhere_is_still_in_the_manual_and_still_has_its_test():
    blocks = [(page, block) for page in PAGES for block in page.blocks if block.commands]
    commands = [command for _, block in blocks for command in block.commands]
    for entry in ELSEWHERE["commands"]:
        for pattern in entry["like"]:
            assert any(command.matches({"like": [pattern]}) for command in commands), pattern
    places = [f"{page.name}#{block.section}" for page, block in blocks]
    for place, entry in ELSEWHERE["tutorials"].items():
        assert place in places
        assert entry.get("blocks") in (None, places.count(place)), place
    for entry in (*ELSEWHERE["commands"], *ELSEWHERE["tutorials"].values()):
        path, _, test = entry["by"].partition("::")
        assert not test or f"def {test}(" in (ROOT / path).read_text()


def parse(arguments, whole=True):
    """Parse a command line as the program does, and look up the chips and scenario it names."""
    command, context = cli.program, click.Context(cli.program)
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        if not (command := command.get_command(context, name)):
            raise click.UsageError(f"no command {name}")
    if not whole and not arguments:
        return
    try:
        given = command.make_context("", list(arguments), context).params
    except click.exceptions.Exit:  # --help
        return
    except click.BadParameter as error:
        missing = isinstance(error, click.MissingParameter)
        if whole if missing else not isinstance(error.param.type, click.Path):
            raise
        return
    options = dict(pairwise(arguments))
    if re.fullmatch(r"[a-z][^/]*(?<!\.toml)", options.get("--profile", "")):
        profiles.find(options["--profile"])
    if "--set" in options and not given["name"].startswith("."):
        values = dict(value.split("=") for flag, value in pairwise(arguments) if flag == "--set")
        definition.find(given["name"]).values(values)


def check(call, whole=True):
    program, *arguments = call[1:] if call[0] == "sudo" and call[1:] else call
    if Path(program).name == "swtpm-timing":
        parse(arguments, whole)
    elif program == "./run" and arguments:
        assert re.search(rf"^{arguments[0]}\b.*\)$", (ROOT / "run").read_text(), re.MULTILINE)
        if arguments[0] == "bench":
            for name in filter(str.islower, arguments[1:]):
                assert name.startswith("-") or (ROOT / "tools/bench" / f"{name}.py").exists()


@each_page
def test_every_command_line_parses(page):
    for block in page.blocks:
        for command in block.commands:
            for call in command.calls:
                check(call)


@each_page
def test_every_command_in_the_text_parses(page):
    """The text leaves out the program's name, and arguments that are beside the point."""
    groups = "lab|libvirt|profiles|reproduce|scenario|study|trace"
    for code in page.inline_code:
        line = re.sub(rf"^(?=({groups}) [a-z])", "swtpm-timing ", code)
        if re.match(r"(sudo )?(swtpm-timing|\./run) ", line) and code not in NO_COMMANDS:
            # An option may be named without its value.
            line = re.sub(r" --(keep|profile|inventory|set)$", r"\g<0> X", line)
            check(commands_in(line)[0].calls[0], whole=False)


@pytest.mark.parametrize(
    "line",
    [
        "swtpm-timing profile list",
        "sudo swtpm-timing calibrate",
        "sudo .venv/bin/swtpm-timing attach vm --profiles instant",
        "sudo swtpm-timing scenario run voip --profile infineon",
        "sudo swtpm-timing scenario run voip --set seconds=0",
        'export URI="$(swtpm-timing lab start)"',
        "./run bench nothing",
        "./run nothing",
    ],
)
def test_a_wrong_command_line_is_noticed(line):
    with pytest.raises((click.UsageError, InputError, AssertionError)):
        check(commands_in(line)[0].calls[0])


@each_page
def test_the_hook_and_the_schema_accept_the_xml(page):
    for block in page.blocks:
        if block.language != "xml":
            continue
        given = ElementTree.fromstring(block.content)
        if namespaces.of(given) == metadata.NOTE_NAMESPACE:
            continue
        (timing,) = given.iter(f"{{{metadata.NAMESPACE}}}timing")
        domain = ElementTree.fromstring("<domain><metadata/></domain>")
        domain[0].append(timing)
        assert profiles.find(metadata.parse(domain).profile)
        validate = ["xmllint", "--noout", "--relaxng", SCHEMA, "-"]
        subprocess.run(validate, input=ElementTree.tostring(timing), check=True)

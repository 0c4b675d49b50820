"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from fixtures.cli import cli
from interfaces import surface
from interfaces.printed import RELEASED, assert_fields
from swtpm_timing import traces
from swtpm_timing.virt.lab import Lab

SAMPLES = Path(__file__).parents[1] / "formats" / "1"


@pytest.fixture(scope="module")
def today():
    return {*surface.python(), *surface.command_line()}


@pytest.fixture(scope="module")
def released():
    lines = RELEASED.read_text().splitlines()
    return {line for line in lines if not line.startswith(("#", "printed "))}


def test_a_path_may_be_text():
    assert traces.read(str(SAMPLES / "trace.jsonl")) == traces.read(SAMPLES / "trace.jsonl")
    assert Lab("/a/lab").uri == Lab(Path("/a/lab")).uri


def test_a_summary_keeps_its_fields():
    printed = cli("trace", "summary", SAMPLES / "trace.jsonl", "--json", in_process=True).stdout
    assert_fields("trace summary", json.loads(printed))


def test_all_that_was_released_is_still_there(today, released):
    gone = released - {older for line in today for older in surface.with_fewer_arguments(line)}
    assert not gone, "\n".join(sorted(gone))


def test_only_an_optional_last_argument_may_be_new():
    assert list(surface.with_fewer_arguments("python f(a, b=..., *, c=..., **d)")) == [
        "python f(a, b=..., *, c=..., **d)",
        "python f(a, b=..., *, c=...)",
        "python f(a, b=...)",
        "python f(a)",
    ]


def test_all_that_is_public_is_recorded(today, released):
    assert not today - released, "\n".join([f"add to {RELEASED.name}:", *sorted(today - released)])

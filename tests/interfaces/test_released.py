"""A program that was written against a release keeps working."""

from pathlib import Path

import pytest

from interfaces import surface
from swtpm_timing import traces
from swtpm_timing.virt.lab import Lab

RELEASED = Path(__file__).with_name("released.txt")
SAMPLES = Path(__file__).parents[1] / "formats" / "1"
RUNS = {
    "profiles list": [],
    "profiles show": ["mldsa-fast"],
    "profiles compare": ["zaurus-rsa"],
    "reproduce energy": [],
    "reproduce ftpm": [],
    "scenario list": [],
    "study report": [SAMPLES / "results"],
    "study run": [SAMPLES / "study.toml", "--dry-run"],
    "trace reprice": [SAMPLES / "trace.jsonl", "--profile", SAMPLES / "chip.toml"],
    "trace summary": [SAMPLES / "trace.jsonl"],
}


@pytest.fixture(scope="module")
def today():
    return {*surface.python(), *surface.command_line(), *surface.printed_json(RUNS)}


@pytest.fixture(scope="module")
def released():
    return {line for line in RELEASED.read_text().splitlines() if not line.startswith("#")}


def test_a_path_may_be_text():
    assert traces.read(str(SAMPLES / "trace.jsonl")) == traces.read(SAMPLES / "trace.jsonl")
    assert Lab("/a/lab").uri == Lab(Path("/a/lab")).uri


def test_all_that_was_released_is_still_there(today, released):
    assert not released - today, "\n".join(sorted(released - today))


def test_all_that_is_public_is_recorded(today, released):
    assert not today - released, "\n".join([f"add to {RELEASED.name}:", *sorted(today - released)])

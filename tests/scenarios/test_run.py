from types import SimpleNamespace

import pytest

from swtpm_timing.errors import Error, Refused
from swtpm_timing.guests.ssh import CommandFailed
from swtpm_timing.scenarios.run import Run


@pytest.fixture
def run():
    return Run({}, "2.0", {})


@pytest.mark.parametrize(
    "error", [Refused("stale nonce 7"), CommandFailed("x", 1, "stale nonce 7")]
)
def test_an_attack_records_why_it_was_refused(run, error):
    with run.attack("replay", refused_with=r"stale nonce \d"):
        raise error
    assert [(span.kind, span.refusal) for span in run.spans] == [("attack", "stale nonce 7")]


def test_an_attack_that_succeeds_fails_the_run(run):
    with pytest.raises(Error, match="not refused"), run.attack("replay", refused_with="stale"):
        pass
    assert run.current.name == "replay"


@pytest.mark.parametrize(
    "error", [CommandFailed("send stale", 127, "not found"), Error("stale guest hangs")]
)
def test_an_attack_that_fails_for_another_reason_fails_the_run(run, error):
    with pytest.raises(Error), run.attack("replay", refused_with="stale"):
        raise error
    assert not run.spans


def test_phases_neither_nest_nor_repeat(run):
    with run.phase("a"), pytest.raises(Error, match="do not nest"), run.phase("b"):
        pass
    with pytest.raises(Error, match="two phases"), run.phase("a"):
        pass


def test_a_phase_owns_the_whole_lines_written_during_it(tmp_path):
    trace = tmp_path / "trace"
    trace.write_text("header\n1\n")
    run = Run({"a": SimpleNamespace(trace=trace), "stock": SimpleNamespace(trace=None)}, "2.0", {})
    with trace.open("a", buffering=1) as file:
        with run.phase("first"):
            file.write("2\n3\nhalf of 4")
        file.write("\n")
        with run.phase("idle"):
            pass
        with run.phase("last"):
            file.write("5\n")
    assert [list(span.seqs["a"]) for span in run.spans] == [[2, 3], [], [5]]

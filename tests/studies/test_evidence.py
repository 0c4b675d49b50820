"""The gate never passes what it has not seen."""

import csv
import io
import json
import resource
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fixtures.cli import cli, study, swtpm_timing
from fixtures.studies import CHIP
from swtpm_timing import profiles
from swtpm_timing.errors import Error
from swtpm_timing.options import Options
from swtpm_timing.studies import checks, comparison, store
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.wire import frame, u16

BUDGET = '[[budgets]]\nphase = "login"\nmax_count = 4\n'
# The scenario's last phase ends, and others follow, as an application names them.
AGAIN = "pass\n    with run.phase('login (2)'): [random() for _ in range({})]"


def test_a_phase_that_occurs_again_is_held_to_its_budget(results_of):
    for count, status in ((4, 0), (5, 1)):
        folder = results_of(AGAIN.format(count), phase="login", tail=BUDGET)
        said = study("compare", folder, folder, status=status)
    assert "5, over the budget of 4" in said.stderr


def test_a_phase_that_one_repeat_lacks_fails_unless_the_study_allows_it(results_of):
    more = "pass\n    if not run.guest.seed:\n        with run.phase('login'): random()"
    folder = results_of(more, tail=BUDGET)
    assert "repeat 2 has no phase 'login'" in study("compare", folder, folder, status=1).stderr
    folder = results_of(more, tail=f"{BUDGET}may_be_missing = true")
    study("compare", folder, folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"phase": "renamed"}, "NEW lacks the phase 'use'"),
        ({"settings": "repeats = 1"}, "only OLD has repeat 2"),
        ({"settings": f'profiles = ["{CHIP}", "intel-ptt"]'}, "only NEW has results"),
    ],
)
def test_what_only_one_side_has_fails_unless_the_study_allows_it(results_of, change, cause):
    old = results_of()
    assert cause in study("compare", old, results_of(**change), status=1).stderr
    study("compare", old, results_of(**change, tail="[tolerance]\nmay_be_missing = true"))


def test_a_trace_that_reached_its_limit_fails(tmp_path):
    for name, count in (("old", 5000), ("new", 15000)):
        chip, options = profiles.find(CHIP), Options(mode="account", variance="mean")
        with swtpm.started("2.0", chip, options, trace_mib=1 if name == "new" else 9) as tpm:
            for _ in range(count):
                tpm.connection.transmit(frame(0x8001, 0x17B, u16(8)))
            shutil.copy(tpm.trace.path, tmp_path / name)
    assert (
        "reached its limit"
        in cli("study", "compare", tmp_path / "old", tmp_path / "new", status=1).stderr
    )


def passes(old, new):
    try:
        return not checks.failed(comparison.compare(store.load(old), store.load(new)).checks)
    except Error:
        return False


def lists_in(value):
    if isinstance(value, list) and value:
        yield value
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from lists_in(item)


def damage(folder, draw):
    """Remove, cut or duplicate a file, a line of a trace, or an item of a JSON list."""
    path = draw(st.sampled_from(sorted(folder.rglob("*"))))
    how = draw(st.sampled_from(["remove", "cut", "remove a part", "duplicate a part"]))
    if path.is_dir():
        shutil.rmtree(path)
    elif how == "remove":
        path.unlink()
    elif how == "cut":
        path.write_bytes(path.read_bytes()[: draw(st.integers(0, path.stat().st_size))])
    elif path.suffix == ".json":
        document = json.loads(path.read_text())
        # A budget is what is asked, and no evidence.
        lists = [one for one in lists_in(document) if one is not document.get("budgets")]
        change(draw(st.sampled_from(lists)), how, draw)
        path.write_text(json.dumps(document))
    elif lines := path.read_text().splitlines(keepends=True):
        change(lines, how, draw)
        path.write_text("".join(lines))


def change(parts, how, draw):
    at = draw(st.integers(0, len(parts) - 1))
    parts[at : at + 1] = [parts[at]] * 2 * how.startswith("duplicate")


@pytest.fixture
def failing_pairs(results_of):
    old = results_of()
    over_budget = results_of(AGAIN.format(5), phase="login", tail=BUDGET)
    pairs = [(old, results_of("run.guest.seed and random()")), (over_budget, over_budget)]
    assert passes(old, old)
    assert not any(passes(*pair) for pair in pairs)
    return pairs


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_no_damage_turns_a_failing_gate_into_a_passing_one(failing_pairs, tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damaged")
    pair = data.draw(st.sampled_from(failing_pairs))
    sides = [shutil.copytree(one, folder / name) for one, name in zip(pair, "ab", strict=True)]
    damage(data.draw(st.sampled_from(sides)), data.draw)
    assert not passes(*sides)
    shutil.rmtree(folder)


def test_a_study_with_millions_of_cells_is_refused_before_they_are_built(tmp_path):
    grid = "parameters = { " + ", ".join(f"{name} = {list(range(10))}" for name in "abcd") + " }"
    scenarios = (f'[scenarios.s{number}]\ncommand = "true"\n{grid}\n' for number in range(400))
    (tmp_path / "study.toml").write_text(f'format = 1\nprofiles = ["{CHIP}"]\n{"".join(scenarios)}')
    done = subprocess.run(
        swtpm_timing("study", "run", tmp_path / "study.toml"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "at least 12000000 cells" in done.stderr) == (2, True), done.stderr


def test_control_characters_stay_inside_their_cell_and_out_of_the_terminal(tmp_path):
    name = "x\r=1+1\x1b[2J\n<b>|"
    with swtpm.started("2.0", profiles.find("instant")) as tpm:
        header, line = map(json.loads, tpm.trace.path.read_text().splitlines())
    trace = tmp_path / "trace.jsonl"
    trace.write_text(
        f"{json.dumps(header | {'profile': name})}\n{json.dumps(line | {'command': name})}\n"
    )
    for arguments in (("trace", "export"), ("study", "report", "--format", "csv-commands")):
        cli(*arguments, trace, "-o", tmp_path / "out.csv")
        _, row = csv.reader(io.StringIO((tmp_path / "out.csv").read_bytes().decode(), newline=None))
        assert name.replace("\r", "\n") in row
    for arguments in (
        ("trace", "summary", trace),
        ("trace", "check", trace, "--profile", "instant"),
        ("study", "report", trace),
        ("study", "report", trace, "--format", "markdown"),
        ("study", "compare", trace, trace, "--junit", tmp_path / "junit.xml"),
    ):
        printed = subprocess.run(swtpm_timing(*arguments), capture_output=True, check=False).stdout
        assert printed
        assert not set(printed) & set(b"\r\x1b"), arguments
    ElementTree.parse(tmp_path / "junit.xml")

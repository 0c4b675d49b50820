"""Grouping commands changes no total."""

import random
from itertools import cycle, islice

import msgspec
import pytest

from fixtures.tpms import exercise_tpm2
from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.traces import repricing, tally
from swtpm_timing.traces.export import write_trace
from swtpm_timing.traces.repricing import repriced_totals


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    chip, chance = profiles.find("infineon-slb9670"), random.Random(19)
    with swtpm.started("2.0", chip, Options(mode="account", persona=False)) as running:
        exercise_tpm2(running)
        header, records = running.trace.header, running.records()
    varied = (
        msgspec.structs.replace(
            one, seq=seq, idle_ms=round(chance.random() * 900, 6), late=seq % 7 == 0
        )
        for seq, one in enumerate(islice(cycle(records), 700), 1)
    )
    path = tmp_path_factory.mktemp("trace") / "long.jsonl"
    with path.open("w") as file:
        write_trace(file, header, traces.reprice(varied, chip, Options()))
    return traces.read(path)


@pytest.mark.parametrize("most", [0, 5000])
def test_merging_groups_changes_no_digit(trace, monkeypatch, most):
    whole = traces.summarize(trace)
    monkeypatch.setattr(tally, "_MAX_EXACT_GROUPS", most)
    assert traces.summarize(trace) == traces.summarize(list(trace)) == whole
    assert (whole.count, whole.late) == (700, 100)
    for row in whole.commands:
        total_ms = 0.0
        for record in trace:
            total_ms += record.charged_ms * (record.command == row.command)
        assert row.charged_ms == round(total_ms, 6)


@pytest.mark.parametrize("options", [Options(seed=3, scale=0.3), Options(variance="worst")])
def test_repricing_on_many_chips_at_once_is_repricing_on_each(trace, options):
    names = ("dtpm3-prime-pool", "zaurus-rsa", "microsoft-pluton-6.3", "instant", "intel-ptt")
    chips = list(map(profiles.find, names))
    each = [traces.summarize(traces.reprice(trace, chip, options)) for chip in chips]
    assert repriced_totals(trace, chips, options) == each


def test_a_bad_line_far_into_a_trace_has_its_number(trace, tmp_path):
    lines = trace.path.read_text().splitlines(keepends=True)
    lines[600] = lines[600].rstrip() + lines[601]
    (tmp_path / "bad").write_text("".join(lines))
    with pytest.raises(InputError, match="line 601: not a command"):
        traces.summarize(traces.read(tmp_path / "bad"))


def test_repricing_in_parts_gives_the_same_totals(trace, monkeypatch):
    chips = [profiles.find("dtpm3-prime-pool")]
    (whole,) = repriced_totals(trace, chips, Options())
    monkeypatch.setattr(repricing, "_COMMANDS_AT_ONCE", 7)
    (parts,) = repriced_totals(trace, chips, Options())
    for name in ("count", "requests", "charged_ms", "expected_ms"):
        assert getattr(parts, name) == getattr(whole, name)


@pytest.mark.parametrize("name", ["infineon-slb9670", "dtpm3-prime-pool", "intel-ptt"])
@pytest.mark.parametrize("options", [Options(seed=1), Options(seed=2), Options(variance="worst")])
def test_the_expected_time_is_the_charge_with_no_draw(trace, name, options):
    chip = profiles.find(name)
    mean, drawn = (
        traces.summarize(traces.reprice(trace, chip, one))
        for one in (Options(variance="mean"), options)
    )
    assert drawn.expected_ms == pytest.approx(mean.charged_ms, abs=1e-3)
    assert drawn.charged_ms != mean.charged_ms


@pytest.mark.parametrize(
    ("codes", "requests"),
    [([0x922, 0], 1), ([0x90A, 0x908, 0, 0], 2), ([0x101, 0], 2), ([0, 0x922], 2)],
)
def test_a_command_that_is_sent_again_counts_once(trace, codes, requests):
    first, other = list(trace)[:2]
    assert first.command != other.command
    records = [one for rc in codes for one in (msgspec.structs.replace(first, rc=rc), other)]
    summary = traces.summarize(records)
    assert (summary.count, summary.requests) == (2 * len(codes), len(codes) + requests)
    assert traces.add_up([summary] * 2, first.command).requests == 2 * requests

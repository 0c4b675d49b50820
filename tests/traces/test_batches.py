"""Adding up in batches gives what adding up line by line gives, to the last digit."""

import json
import random
from itertools import cycle, islice

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.tpms import exercise_tpm2
from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.traces import batches
from swtpm_timing.traces.export import write_trace
from swtpm_timing.traces.repricing import repriced_totals


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    chip, chance = profiles.find("infineon-slb9670"), random.Random(19)
    with swtpm.started("2.0", chip, Options(mode="account")) as running:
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


@pytest.mark.parametrize("size", [1, 5000])
def test_the_size_of_a_batch_changes_no_digit(trace, monkeypatch, size):
    whole = traces.summarize(trace)
    monkeypatch.setattr(batches, "_CHARACTERS", size)
    monkeypatch.setattr(batches, "_RECORDS", size)
    assert traces.summarize(trace) == traces.summarize(list(trace)) == whole
    assert (whole.count, whole.late) == (700, 100)
    for row in whole.commands:
        total_ms = 0.0
        for record in trace:
            total_ms += record.charged_ms * (record.command == row.command)
        assert row.charged_ms == round(total_ms, 6)


@pytest.mark.parametrize("options", [Options(seed=3, scale=0.3), Options(variance="worst")])
def test_repricing_on_many_chips_at_once_is_repricing_on_each(trace, monkeypatch, options):
    monkeypatch.setattr(batches, "_CHARACTERS", 20_000)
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


def test_what_the_plugin_writes_is_scanned():
    with swtpm.started("2.0", profiles.find("intel-ptt"), Options(mode="account")) as running:
        exercise_tpm2(running)
        records = running.records()
        batch = batches._of_text(running.trace.path.read_text().partition("\n")[2], len(records))
    assert [group.command for group in batch.in_order()] == [one.command for one in records]
    for name, column in batch.columns.items():
        assert list(column) == [getattr(one, name) or 0 for one in records]


LINE = (
    '{"seq":1,"time":2.5,"command":"TPM2_Sign","rc":0,"in_bytes":1,"out_bytes":2,"ops":{"hmac":1},'
    '"idle_ms":0.25,"charged_ms":3.125,"basis":"derived","delivered_ms":4}\n'
)
PIECES = [*'0159.-e"\\{}[]:, \n', '"charged_ms":7,', '"x":{"assumed_ms":1},', "9" * 17, "é"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, len(LINE)), st.integers(0, 2), st.sampled_from(PIECES)), max_size=3
    )
)
@pytest.mark.filterwarnings("ignore")
def test_scanning_and_decoding_agree_on_a_damaged_line(trace, edits):
    line = LINE
    for place, dropped, piece in edits:
        line = line[:place] + piece + line[place + dropped :]
    path = trace.path.with_name("damaged")
    path.write_text(f"{json.dumps(trace.header)}\n{LINE}{line}{line.replace(':1}', ':2}')}")

    def outcome(way):
        try:
            return traces.summarize(way(traces.read(path)))
        except InputError as error:
            return str(error)

    assert outcome(lambda whole: whole) == outcome(iter)

"""Adding up in batches gives what adding up line by line gives, to the last digit."""

import random
from itertools import cycle, islice

import msgspec
import pytest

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
        msgspec.structs.replace(one, seq=seq, idle_ms=chance.random() * 900, late=seq % 7 == 0)
        for seq, one in enumerate(islice(cycle(records), 700), 1)
    )
    path = tmp_path_factory.mktemp("trace") / "long.jsonl"
    with path.open("w") as file:
        write_trace(file, header, traces.reprice(varied, chip, Options()))
    return traces.read(path)


@pytest.mark.parametrize("size", [1, 64])
def test_the_size_of_a_batch_changes_no_digit(trace, monkeypatch, size):
    whole = traces.summarize(trace)
    monkeypatch.setattr(batches, "_SIZE", size)
    assert traces.summarize(trace) == whole
    assert (whole.count, whole.late) == (700, 100)
    for row in whole.commands:
        total_ms = 0.0
        for record in trace:
            total_ms += record.charged_ms * (record.command == row.command)
        assert row.charged_ms == round(total_ms, 6)


@pytest.mark.parametrize("options", [Options(seed=3, scale=0.3), Options(variance="worst")])
def test_repricing_on_many_chips_at_once_is_repricing_on_each(trace, monkeypatch, options):
    monkeypatch.setattr(batches, "_SIZE", 100)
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

"""The range in which the real chip's time should lie."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.cli import cli
from swtpm_timing import profiles, traces
from swtpm_timing.launch import compiler
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.workloads import shipped_work
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Code, Tpm2, ordinary, storage
from swtpm_timing.tpm.wire import u16
from swtpm_timing.traces import ranges
from swtpm_timing.traces.repricing import PricedChip

CHIP = "infineon-slb9670"


def recorded(name, **options):
    options = Options(mode="account", persona=False, **options)
    with swtpm.started("2.0", profiles.find(name), options) as running:
        tpm = Tpm2(running.connection)
        tpm.call(Code.GetRandom, u16(32))
        parent = tpm.create_primary(storage("ECC-NIST_P256"))
        tpm.call(Code.ContextSave, handles=[parent])
        tpm.create(parent, ordinary("RSA-1024"))
        return running.records()


def ends(summary):
    return summary.charged_low_ms, summary.charged_high_ms


@pytest.fixture(scope="module")
def records():
    return recorded(CHIP, variance="mean")


def test_a_measured_time_has_a_narrow_range_and_an_assumed_one_a_wide_one(records):
    rows = {row.command: row for row in traces.summarize(records).commands}
    widths = {name: row.charged_high_ms / row.charged_low_ms for name, row in rows.items()}
    assert 1 < widths["TPM2_GetRandom"] < 1.6
    assert widths["TPM2_ContextSave"] > 3


def test_ranges_add_up_and_never_average_out(records):
    one = traces.summarize(records)
    many = pytest.approx([100 * end for end in ends(one)])
    assert ends(traces.summarize(records * 100)) == many
    assert ends(traces.add_up([one] * 100)) == many


@pytest.mark.parametrize("options", [{"seed": 1}, {"seed": 2}, {"variance": "worst"}])
def test_the_range_is_about_the_mean_whatever_was_drawn(records, options):
    usual, drawn = traces.summarize(records), recorded(CHIP, **options)
    total = traces.summarize(drawn)
    assert ends(total) == pytest.approx(ends(usual), rel=0.01)
    repriced = traces.reprice(records, profiles.find(CHIP), Options(**options))
    assert ends(traces.summarize(repriced)) == pytest.approx(ends(total))


def test_a_slow_run_has_a_range_down_to_an_ordinary_one():
    slow = recorded("nuvoton-npct75x-7.2.3.1")[1:2]
    assert traces.summarize(slow).charged_low_ms < 3 < 30 < traces.summarize(slow).charged_ms


def test_what_an_earlier_release_stored_gets_a_range():
    samples = Path(__file__).parents[1] / "formats/1"
    summary = json.loads(cli("trace", "summary", samples / "trace.jsonl", "--json").stdout)
    assert 0 < summary["charged_low_ms"] < summary["charged_ms"] < summary["charged_high_ms"]
    report = json.loads(cli("study", "report", samples / "results", "--json").stdout)
    tpm = report["workloads"][0]["series"][-1]["tpm"]
    assert 0 < tpm["charged_low_ms"] < tpm["charged_ms"]["mean"] < tpm["charged_high_ms"]


@settings(derandomize=True)
@given(st.floats(1e-3, 1e9), st.floats(1, 100))
def test_what_is_printed_holds_the_range_in_two_digits(low, ratio):
    texts = ranges.shown(low, low * ratio).replace(",", "").split(" to ")
    assert 0.9 * low < float(texts[0]) <= low * (1 + 1e-9)
    assert low * ratio * (1 - 1e-9) <= float(texts[1]) <= 1.1 * low * ratio
    assert all(len(text.replace(".", "").strip("0")) <= 2 for text in texts)


def test_the_time_allowed_for_a_single_run_holds_our_own_draws():
    chip = profiles.find("infineon-slb9670")
    key = shipped_work()[workloads.Test.named("Create key=RSA-2048")]
    for count in (1, 10):
        allowed_ms = PricedChip(chip, 1).rank([(key, count)]).longest_run_ms
        pricer = compiler.pricer(chip, Options())
        runs_ms = [sum(pricer.charge(key).time_ms for _ in range(count)) for _ in range(400)]
        assert allowed_ms / 5 < max(runs_ms) <= allowed_ms


def test_a_summary_claims_only_what_was_validated_and_gives_no_other_chip_s_advice(tmp_path):
    (own := tmp_path / "intel-ptt.toml").write_text('format = 1\nextends = "infineon-slb9670"')
    flags = "--profile", own, "--mode", "account", "--trace", tmp_path / "trace"
    said = " ".join(cli("exec", "--tpm", *flags, "--", "tpm2_createprimary", "-Q").stderr.split())
    assert re.search(r"For a single run, allow .* held \d+% of .* would save", said)
    assert "9 times in 10" not in said
    later = " ".join(cli("trace", "summary", tmp_path / "trace").stdout.split())
    assert "would save" not in later
    assert "is not installed, or has changed" in later


def test_a_summary_names_what_the_persona_refused():
    flags = "--profile", "infineon-slb9670", "--mode", "account"
    said = cli("exec", "--tpm", *flags, "--", "tpm2_createprimary", "-Gecc384", status=1).stderr
    assert re.search(r"persona refused TPM2_CreatePrimary .*p384", " ".join(said.split()))

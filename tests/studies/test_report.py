import csv
import io
import json
import os
import re
import subprocess
from html.parser import HTMLParser

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.cli import study
from fixtures.studies import CHIP, OTHER_CHIP, write_script_study
from swtpm_timing import profiles, traces
from swtpm_timing.options import Options
from swtpm_timing.studies import reports, store
from swtpm_timing.studies.reports import text
from swtpm_timing.studies.reports.series import Estimate, Timeline
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.traces import repricing

MARKUP = '=1+1<img src=x onerror="alert(1)">$^$|*a*--></svg>'


def report_of(folder):
    return json.loads(study("report", folder, "--json").stdout)


def findings_of(folder):
    found = report_of(folder)["workloads"][0]["findings"]
    return {(one["kind"], *one["commands"]): one["text"] for one in found}


def test_the_figures_are_those_of_the_trusted_phases_traces(results_of):
    folder = results_of(settings=f'profiles = ["{CHIP}", "{OTHER_CHIP}"]')
    report = report_of(folder)
    stock, timed, _ = report["workloads"][0]["series"]
    charged = [
        sum(record.charged_ms for record in list(traces.read(run.traces["guest"]))[-5:])
        for run in store.load(folder).finished
        if run.cell.profile == CHIP
    ]
    tpm = timed["tpm"]
    assert (stock["profile"], stock["tpm"], timed["profile"], tpm["count"]) == (None, None, CHIP, 5)
    assert tpm["charged_ms"]["mean"] == pytest.approx(sum(charged) / 2)
    assert sum(tpm["basis_ms"].values()) == pytest.approx(sum(charged) / 2)
    assert sum(row["charged_ms"] for row in tpm["commands"]) == pytest.approx(sum(charged) / 2)
    assert timed["elapsed_ms"]["mean"] >= tpm["charged_ms"]["mean"]  # though nothing waited
    beyond = timed["elapsed_ms"]["mean"] - stock["elapsed_ms"]["mean"]
    assert timed["overhead_ms"]["mean"] == pytest.approx(beyond, abs=1e-3)
    assert report["workloads"][0]["findings"] == []
    assert re.search("emulated.*account mode", " ".join(report["notes"]))

    rows = list(csv.DictReader(io.StringIO(study("report", folder, "--format", "csv").stdout)))
    own = [row for row in rows if row["profile"] == CHIP and row["kind"] == "trusted"]
    assert len(rows) == 6 * 3
    assert sum(float(row["charged_ms"]) for row in own) == pytest.approx(sum(charged))


def test_an_interval_is_student_s():
    assert Estimate.of([1, 2, 3]) == Estimate(2, pytest.approx(4.302653 / 3**0.5))
    assert Estimate.of([1]) == Estimate(1, None)


def test_energy_is_shown_where_the_profile_knows_it(without_vms):
    with swtpm.started("1.2", profiles.find("zaurus-rsa"), Options(mode="account")) as running:
        Tpm12(running.connection).create_endorsement_key()
        energy_mj = traces.summarize(running.trace).charged_mj
        html = study("report", running.trace.path, "--format", "html").stdout
    assert energy_mj > 0
    assert {"energy, mJ", f"{energy_mj:,.1f}"} <= set(Page(html).texts)


def test_late_replies_are_mentioned(results_of):
    folder = results_of("primary('RSA-2048')", 'repeats = 1\nmode = "delay"\nscale = 1e-6')
    assert any("replies came over 1 ms late" in note for note in report_of(folder)["notes"])


def test_one_run_ranks_every_chip_as_repricing_its_trace_would(results_of, monkeypatch):
    folder = results_of("primary('RSA-2048')", 'profiles = ["instant"]\nrepeats = 1')
    assert "time-outs, retries, races" in " ".join(study("report", folder).stdout.split())
    monkeypatch.undo()
    ranks = report_of(folder)["workloads"][0]["ranking"]
    left_out = set(profiles.names()) - {one["profile"] for one in ranks}
    assert left_out == {
        one.name
        for one in map(profiles.find, profiles.names())
        if one.tpm_version == "1.2" or one.is_alias or one.what_if or not one.has_times
    }
    assert [one["mean_ms"] for one in ranks] == sorted(one["mean_ms"] for one in ranks)
    records = list(traces.read(store.load(folder).finished[1].traces["guest"]))[-7:]
    for one in ranks[::10]:
        priced = traces.reprice(records, profiles.find(one["profile"]), Options(variance="mean"))
        assert one["mean_ms"] == pytest.approx(traces.summarize(priced).charged_ms)


def test_findings_name_a_repeated_primary_an_rsa_key_and_a_time_out(results_of):
    found = findings_of(results_of("primary('RSA-2048'); primary('RSA-2048')", "repeats = 1"))
    assert "rsa2048 storage key (no. 2) again" in found["repeated-primary", "TPM2_CreatePrimary"]
    assert f"on {CHIP}" in found["rsa-key", "TPM2_CreatePrimary"]
    assert "gives up on TPM2_CreatePrimary after" in found["time-out", "TPM2_CreatePrimary"]
    assert len(found) == 3


def test_primaries_that_differ_are_no_repetition(results_of):
    assert not findings_of(results_of("primary('ECC-NIST_P256', b'other')", "repeats = 1"))


def test_a_slowed_chip_passes_the_limit_of_a_short_command(results_of):
    found = findings_of(results_of(settings="repeats = 1\nscale = 1000"))
    assert f"after 2.0 s. At worst it takes longer on {CHIP}" in found["time-out", "TPM2_GetRandom"]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("run.guest.seed and random()", "TPM2_GetRandom ran 3 to 4 times"),
        ("random(8 + (run.guest.seed or 0))", "TPM2_GetRandom differed in its sizes"),
    ],
)
def test_commands_that_vary_between_runs_are_named(results_of, more, words):
    assert words in findings_of(results_of(more))["varies", "TPM2_GetRandom"]


def test_what_differs_only_between_personas_does_not_vary(tmp_path):
    chips = ("infineon-slb9670", "intel-ptt")
    path = write_script_study(tmp_path / "study.toml", "tpm2_getcap algorithms", chips=chips)
    study("run", path)
    assert [kind for kind, *_ in findings_of(tmp_path / "study.results") if kind == "varies"] == []


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_a_browser_a_spreadsheet_and_markdown(results_of, tmp_path):
    folder = results_of(settings=f"name = '{MARKUP}'", name=MARKUP, phase=MARKUP)
    study("report", folder, "-o", tmp_path / "page.html")
    browser = [
        *("chromium", "--headless", "--disable-gpu", "--no-first-run", "--disable-quic"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'browser'}"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--dump-dom", (tmp_path / "page.html").as_uri()),
    ]
    shown = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=240)
    page = Page(shown.stdout)
    assert page.tags.count("svg") == 3
    assert not {"img", "script", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.texts.count(MARKUP) >= 2  # the heading, and the phase
    assert {"TPM2_CreatePrimary", "For a rerun"} <= set(page.texts)

    for form in ("csv", "csv-commands"):
        last = list(csv.DictReader(io.StringIO(study("report", folder, "--format", form).stdout)))[
            -1
        ]
        assert last["scenario"] == last["phase"] == f"'{MARKUP}"
    markdown = study("report", folder, "--format", "markdown").stdout
    assert r"\<img" in markdown
    assert not re.search(r"(?<!\\)<", markdown)


@settings(derandomize=True, database=None)
@given(st.text(st.sampled_from("a1_*<>|\\`[]&#=-. ")))
def test_markdown_s_escapes_hide_all_markup_and_lose_nothing(name):
    escaped = text.Markdown().words(name)
    assert re.sub(r"\\(.)", r"\1", escaped) == name
    assert not set(re.sub(r"\\.", "", escaped)) & set("*<>|\\`[]&#")


def test_a_long_trace_of_many_sizes_gives_a_small_tally_and_timeline(results_of, tmp_path):
    source = store.load(results_of(settings="repeats = 1")).finished[1].traces["guest"]
    header, last = source.read_text().partition("\n")[0], list(traces.read(source))[-1]
    records = [
        msgspec.structs.replace(last, seq=n, time=last.time + n, in_bytes=n % 97, out_bytes=n % 89)
        for n in range(1, 20_001)
    ]
    path = tmp_path / "long.jsonl"
    path.write_bytes(header.encode() + b"\n" + msgspec.json.Encoder().encode_lines(records))

    (run,) = store.load(path).finished
    timeline = Timeline(run.result.phases)
    works = reports.patterns_of(run, timeline).tally.works()
    assert len(works) < 100
    assert sum(count for _, count in works) == len(records)
    assert sum(map(len, timeline.lanes.values())) <= 1001
    chip = profiles.find(CHIP)
    exact = traces.summarize(traces.reprice(records, chip, Options(variance="mean"))).charged_ms
    assert repricing.PricedChip(chip, 1).mean_ms(works) == pytest.approx(exact, rel=1e-3)
    assert "20,000" in study("report", path).stdout


def test_time_for_what_a_chip_lacks_is_a_warning_and_a_persona_fails_the_cell(results_of):
    more = 'primary("ECC-NIST_P384")'
    found = findings_of(results_of(more, settings="persona = false"))
    assert f"on {CHIP} is charged for TPM2_CreatePrimary" in found["lacking", "TPM2_CreatePrimary"]
    assert found["refused", "TPM2_CreatePrimary"].startswith(CHIP)
    results = store.load(results_of(more))
    assert [run.cell.profile for run in results.finished] == [None, None]
    assert not {kind for kind, *_ in findings_of(results_of())} & {"lacking", "refused"}


def test_one_run_gives_no_overhead(results_of):
    _, timed = report_of(results_of("primary('RSA-2048')", "repeats = 1"))["workloads"][0]["series"]
    assert timed["overhead_ms"] is None

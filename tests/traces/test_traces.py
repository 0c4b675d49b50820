"""Reading, summing, repricing and exporting what the plugin wrote."""

import csv
import io
import itertools
import json

import pytest

from fixtures.cli import cli
from fixtures.tpms import send_paper_commands
from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12, Usage
from swtpm_timing.tpm.wire import TpmError

OPTIONS = Options(seed=5, scale=0.5, mode="account")
VERBS = [["summary"], ["reprice"], ["export"]]


def record(name, owned):
    with swtpm.started("1.2", profiles.find(name), OPTIONS, state=owned.state) as running:
        tpm = Tpm12(running.connection)
        send_paper_commands(tpm, owned.material)
        for _ in range(2):
            tpm.create_wrap_key(Usage.BIND, 512)
        with pytest.raises(TpmError):
            tpm.sign(tpm.srk, bytes(20))
        running.stop()
        return running.trace.path.read_text()


@pytest.fixture(scope="module")
def text(owned):
    return record("infineon-1.2", owned)


@pytest.fixture
def path(tmp_path, text):
    (tmp_path / "run.jsonl").write_text(text)
    return tmp_path / "run.jsonl"


def charges(path):
    return [(r.charged_ms, r.basis, r.assumed_ms, r.charged_mj) for r in traces.read(path)]


def summary_of(path):
    return json.loads(cli("trace", "summary", path, "--json").stdout)


def test_the_summary_adds_up(path):
    summary = summary_of(path)
    rows = {row["command"]: row for row in summary["commands"]}
    assert (rows["TPM_Sign"]["count"], rows["TPM_Sign"]["failed"]) == (2, 1)
    assert (rows["TPM_Seal"]["charged_ms"], rows["TPM_Seal"]["basis"]) == (90.4, "measured")
    assert rows["TPM_CreateWrapKey"]["basis"] == "assumed"
    total_ms = sum(charge[0] for charge in charges(path))
    assert summary["charged_ms"] == pytest.approx(total_ms)
    assert sum(summary["basis_ms"].values()) == pytest.approx(total_ms)
    assert "% assumed" in cli("trace", "summary", path).stdout


def test_repricing_under_its_own_profile_gives_its_own_charges(path, tmp_path):
    cli("trace", "reprice", path, "-o", tmp_path / "again")
    assert charges(tmp_path / "again") == charges(path)
    cli("trace", "reprice", path, "--seed", "6", "-o", tmp_path / "again")
    assert charges(tmp_path / "again") != charges(path)


@pytest.mark.parametrize("name", ["stmicro-1.2", "zaurus-rsa"])
def test_repricing_gives_what_the_other_chip_is_charged(path, tmp_path, owned, name):
    (tmp_path / "real").write_text(record(name, owned))
    cli("trace", "reprice", path, "--profile", name, "-o", tmp_path / "repriced")
    assert charges(tmp_path / "repriced") == charges(tmp_path / "real")
    assert traces.read(tmp_path / "repriced").header["recorded_under"] == "infineon-1.2"


def test_all_chips_of_the_traces_version_are_ranked(path):
    ranking = json.loads(cli("trace", "reprice", path, "--all", "--json").stdout)
    assert [row["expected_ms"] for row in ranking] == sorted(row["expected_ms"] for row in ranking)
    assert {profiles.find(row["profile"]).tpm_version for row in ranking} == {"1.2"}
    assert len(ranking) == 4  # without the what-if profiles


def test_csv_has_a_row_for_each_command_and_no_formula(path, text):
    path.write_text(text.replace("TPM_Seal", "=1+1"))
    rows = list(csv.DictReader(io.StringIO(cli("trace", "export", path).stdout)))
    assert [float(row["charged_ms"]) for row in rows] == [charge[0] for charge in charges(path)]
    [seal] = [row for row in rows if row["command"] == "'=1+1"]
    assert seal["ops"] == "sha1_block=35 rsa_encrypt_2048=1"


def test_perfetto_lays_the_charges_out_without_overlap(path, tmp_path):
    cli("trace", "export", path, "-o", tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["tid"] == 1]
    assert [span["dur"] / 1000 for span in spans] == pytest.approx([c[0] for c in charges(path)])
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))


def test_an_output_never_costs_a_file(path, tmp_path, text):
    cli("trace", "export", path, "-o", path, status=2)
    cli("trace", "reprice", path, "-o", path, status=2)
    assert path.read_text() == text
    (tmp_path / "old.csv").write_text("old")
    path.write_text(text + "rubbish\n")
    cli("trace", "export", path, "-o", tmp_path / "old.csv", status=2)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["old.csv", "run.jsonl"]
    assert (tmp_path / "old.csv").read_text() == "old"


def test_a_trace_reads_the_same_however_it_is_saved(path, text):
    clean = charges(path)
    path.write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n").rstrip()).encode())
    assert charges(path) == clean


@pytest.mark.parametrize("verb", VERBS)
def test_a_cut_off_line_is_left_out_with_a_warning(path, text, verb):
    path.write_text(text[:-40])
    assert cli("trace", *verb, path).stderr.count("is cut off") == 1
    assert summary_of(path)["count"] == text.count('"seq"') - 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: b"", "the file is empty"),
        (lambda text: text[:50], "not a trace"),
        (lambda text: b"a,b\n1,2\n", "not a trace"),
        (lambda text: b"[1, 2]\n", "not a trace"),
        (lambda text: b"\x89PNG\r\n", "not a trace"),
        (lambda text: b'{"a":' * 5000, "not a trace"),
        (lambda text: b"x" * 10**7, "line 1: too long"),
        (lambda text: text.partition(b"\n")[2], "its first line is no header"),
        (lambda text: text.replace(b'"format":1', b'"format":2'), "upgrade swtpm-timing"),
        (lambda text: text.replace(b'"scale":0.5', b'"scale":-1'), "scale must be"),
        (lambda text: text.replace(b'"rc":0', b'"rc":"no"', 1), "line 2: not a command"),
        (lambda text: text.replace(b'"charged_ms":', b'"charged_ms":-', 1), "line 2: not a"),
    ],
)
def test_a_file_that_is_no_trace_is_named(path, text, damage, cause):
    path.write_bytes(damage(text.encode()))
    with pytest.raises(InputError, match=f"run.jsonl: .*{cause}"):
        list(traces.read(path))


@pytest.mark.parametrize("verb", VERBS)
def test_a_missing_trace_is_a_mistake_of_the_users(tmp_path, verb):
    assert "No such file" in cli("trace", *verb, tmp_path / "none", status=2).stderr

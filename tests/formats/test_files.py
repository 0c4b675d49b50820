"""The files of the first release still open, whole. README.md has the rules."""

import json
import re
import shutil
from dataclasses import astuple

import msgspec
import pytest
from msgspec.structs import replace

from fixtures.cli import study
from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.scenarios import definition as scenarios
from swtpm_timing.studies import definition as studies
from swtpm_timing.studies import store
from swtpm_timing.studies.results import Budget, Tolerance
from swtpm_timing.traces.repricing import with_means
from swtpm_timing.virt import layout
from swtpm_timing.virt.host import installation
from swtpm_timing.virt.status import read_counters

DIGESTS = {
    "base.toml": "sha256:5ad7671489ec8a5c94335f4cf53cc41d3d088238d48dd85bd8559e4022c3af66",
    "chip.toml": "sha256:b36df116aef0ae9c7bb41dff8c195eeb16f788fd36b016681c24576ba18eabb3",
    "paper.pro": "sha256:144c1b672001836244de33cae801a897efe4dd74f18dc49cb26290d7924cb298",
    "calibrated.toml": "sha256:56b574eb5e928c23690c06d9e0adc5aaa9577bf9f153ac2dceea249b833b5d08",
}
DIGESTS["results/profiles/chip.toml"] = DIGESTS["chip.toml"]
RANDOM = Work("TPM2_GetRandom", 12, 20, {})
KEY = Work("TPM2_Create", 0, 0, {"rsa_keygen_2048": 1})


@pytest.mark.parametrize("name", DIGESTS)
def test_a_profile_keeps_its_digest(samples, name):
    assert profiles.digest(profiles.load(samples / name)) == DIGESTS[name]


def test_a_profile_keeps_its_labels_and_its_charges_under_a_seed(samples):
    chip = profiles.load(samples / "chip.toml")
    assert list(chip.labels.values()) == [
        *("chip", "2.0", "Example", "EX 1", "1.10"),
        *("The same, with a faster RSA engine and little RAM", "base"),
    ]
    assert chip.costs["command"].source == "invented for this sample"
    assert chip.ops_exceeding_ram == ["mldsa_sign_44"]
    pricer = compiler.pricer(chip, Options(seed=7))
    for work, time_ms, energy_mj, basis in [
        (RANDOM, 4.633802, 0.46338, "measured"),
        (RANDOM, 4.800244, 0.480024, "measured"),
        (Work("TPM2_Sign", 70, 280, {"rsa_sign_2048": 1}, "rsa2048:rsassa"), 150, 15, "derived"),
        (Work("TPM2_0x20000001", 14, 10, {}), 12.04, 1.204, "assumed"),
        (KEY, 2, 233.757951, "derived"),  # from the pool
        (KEY, 7726.993757, 772.699376, "derived"),
        (Work("TPM2_PQ_Sign", 0, 0, {"mldsa_sign_44": 1}), 459.692308, 45.969231, "assumed"),
        (Work("TPM2_Sign", 0, 0, {"rsa_sign_3072": 1}), 339.5, 33.95, "assumed"),  # filled in
    ]:
        charge = pricer.charge(work)
        assert (charge.time_ms, charge.energy_mj) == pytest.approx((time_ms, energy_mj), abs=1e-6)
        assert charge.basis == basis


@pytest.mark.parametrize(
    ("name", "work", "time_ms"),
    [
        ("paper.pro", Work("TPM_Sign", 100, 50, {"rsa_sign_2048": 1, "sha1_block": 10}), 332.64),
        ("calibrated.toml", Work("TPM2_GetRandom", 12, 44, {}), 0.2046),
    ],
)
def test_other_profiles_keep_their_means(samples, name, work, time_ms):
    pricer = compiler.pricer(profiles.load(samples / name), Options(variance="mean"))
    assert pricer.charge(work).time_ms == time_ms


def test_a_trace_keeps_its_totals_and_reprices_to_itself(samples):
    trace = traces.read(samples / "trace.jsonl")
    assert (trace.header["digest"], trace.options) == (DIGESTS["chip.toml"], Options(seed=7))
    total = traces.summarize(trace)
    assert (total.count, total.late, total.faulted, total.stall_ms) == (7, 2, 2, 20)
    assert (total.charged_ms, total.charged_mj) == (96.85982, 9.685981)
    assert total.basis_ms == {"measured": 15.42982, "derived": 17.43, "assumed": 64}
    chip = profiles.load(samples / "chip.toml")
    assert list(traces.reprice(trace, chip, trace.options)) == [
        replace(one, mean_ms=None) if one.mean_ms == one.charged_ms else one
        for one in with_means(trace, [chip])
    ]


def test_a_trace_keeps_its_rare_marks(samples):
    with pytest.warns(traces.TruncatedTraceWarning, match="limit"):
        *_, last = traces.read(samples / "cut-trace.jsonl")
    assert (last.seq, last.charged_ms, last.interrupted, last.last) == (3, 50_000, "closed", True)
    assert last.changed["options"]["scale"] == 10_000


def test_a_study_asks_for_the_cells_that_its_results_hold(samples):
    loaded, stored = studies.load(samples / "study.toml"), store.load(samples / "results").manifest
    for cell, was in zip(loaded.manifest.cells, stored.cells, strict=True):
        assert msgspec.structs.replace(cell, id=was.id) == was
    assert loaded.manifest.budgets == [Budget("draw", "chip", "draw", "TPM2_GetRandom", 20, 1)]
    assert (loaded.manifest.tolerance, loaded.timeout_s) == (Tolerance(2.5, 5), 600)


def test_results_report_and_compare(samples, monkeypatch):
    monkeypatch.setattr(profiles, "names", list)  # Ranking every chip takes seconds.
    results = samples / "results"
    report = json.loads(study("report", results, "--format", "json").stdout)
    (section,) = report["workloads"]
    stock, timed = section["series"]
    assert (stock["profile"], timed["profile"], timed["tpm"]["count"]) == (None, "chip", 3)
    assert [(one["charged_ms"], one["host"]) for one in report["cells"]] == [
        (None, "sample-host"),
        (41.512037, "sample-host"),
    ]
    assert [(rank["profile"], rank["mean_ms"]) for rank in section["ranking"]] == [("chip", 39.92)]
    compared = json.loads(study("compare", results, results, "--json", status=1).stdout)
    assert [(one["old_charged_ms"], one["regression"]) for one in compared["changes"]] == [
        (39.92, False)  # the mean; that run drew 41.512037
    ]
    # Only a draw was over the budget of 20 ms, and budgets are for means.
    assert [one["detail"] for one in compared["checks"] if one["verdict"] == "failed"] == [
        "2, over the budget of 1",
    ]


def test_a_scenario_keeps_its_settings(samples):
    found = scenarios.load(samples / "scenario")
    assert (found.name, found.summary) == ("sample", "Every key of format 1")
    assert (found.tpm_versions, found.packages) == (("2.0", "1.2"), ("jq",))
    assert found.extensions["1.2"] == ("oracle",)
    assert found.guests == {
        "client": scenarios.GuestPlan(memory_mib=512, kernel_arguments="quiet", prepare="true"),
        "server": scenarios.GuestPlan(boot_loader="/boot/loader.efi", uses_tpm=False),
    }
    assert astuple(found.parameters["rounds"]) == ("rounds", 3, "How often", (), 1, 9)
    assert found.parameters["key"].choices == ("rsa", "ecc")


def test_a_running_plugin_s_counters_are_read(samples):
    status = read_counters(samples / "status.json")
    assert (status.profile, status.commands, status.charged_ms) == (
        "infineon-1.2-paper",
        17,
        164.101,
    )
    recent = traces.recent(samples / "recent")
    assert [record.seq for record in recent] == list(range(1, 18))
    assert sum(record.charged_ms for record in recent) == pytest.approx(164.101, abs=0.001)


def uninstall(record):
    root = record.parent / "root"
    for name in json.loads(record.read_text())["created"]:
        (root / name).mkdir(parents=True)
    shutil.copy(record, layout.under(root, layout.LIBRARY.parent))
    installation.apply(root, installation.removed(root))
    return root


def test_an_installation_is_removed_whole(samples):
    assert list(uninstall(samples / "installation.json").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("base.toml", lambda path: profiles.load(path.with_name("chip.toml"))),
        ("chip.toml", profiles.load),
        ("trace.jsonl", traces.read),
        ("study.toml", studies.load),
        ("results/study.json", store.load),
        ("results/cells/887eeb5240aa0122/cell.json", lambda path: store.load(path.parents[2])),
        ("scenario/scenario.toml", lambda path: scenarios.load(path.parent)),
        ("status.json", read_counters),
        ("installation.json", uninstall),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_newer_format_is_refused_by_name(samples, name, read):
    path = samples / name
    path.write_text(re.sub(r'(?m)(^format =|"format":) ?1', r"\1 99", path.read_text()))
    with pytest.raises(InputError, match=f"{path.name}: format 99 is newer .* upgrade"):
        read(path)

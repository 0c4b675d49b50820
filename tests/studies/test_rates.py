"""How many operations a second a chip allows, budgets on that and on metrics, and plain output."""

import json
import re
from pathlib import Path

import pytest

from fixtures.cli import study
from fixtures.studies import write_script_study

SCRIPT = """
tpm-phase enrol --baseline; tpm2_createprimary -Q -G ecc -c key
tpm-phase serve --operations 4; for _ in 1 2 3 4; do tpm2_getrandom -o random 8; done
tpm-metric served 39
"""
CHIPS = ("infineon-slb9670", "nuvoton-npct75x", "intel-ptt")

pytestmark = pytest.mark.usefixtures("in_own_folder")


def test_the_report_leads_with_each_chips_ceiling_and_fits_80_columns():
    study("run", write_script_study(Path("s.toml"), SCRIPT, chips=CHIPS))
    shown = study("report", "s.results").stdout
    assert max(map(len, shown.splitlines())) <= 80
    first_screen = "\n".join(shown.splitlines()[:14])
    (section,) = json.loads(study("report", "s.results", "--format", "json").stdout)["workloads"]
    for series in section["series"][1:]:
        each_ms = series["phases"][-1]["expected_ms"] / 4
        assert section["ceilings"][series["profile"]]["mean_ms"] == pytest.approx(each_ms, rel=0.2)
        rate = re.search(rf"serve +{series['profile']} .*\) +([\d.,]+) \(", first_screen)[1]
        assert float(rate.replace(",", "")) == pytest.approx(1000 / each_ms, rel=0.05)
    assert len(section["ceilings"]) == len(section["ranking"])
    assert re.search(r"served +39 +39", shown)


@pytest.mark.parametrize(
    ("budget", "status"),
    [
        ('phase = "serve"\nmin_per_second = 1', 0),
        ('phase = "serve"\nmin_per_second = 10000', 1),
        ('phase = "enrol"\nmin_per_second = 1', 1),  # It counts no operations.
        ('metric = "served"\nmin_value = 39\nmax_value = 39', 0),
        ('metric = "served"\nmax_value = 38', 1),
        ('metric = "servd"\nmax_value = 99', 1),
        ('metric = "served"', 2),
        ("min_per_second = 1", 2),
    ],
)
def test_a_budget_holds_a_ceiling_or_a_metric(budget, status):
    study(
        "run",
        write_script_study(Path("s.toml"), SCRIPT, tail=f"[[budgets]]\n{budget}"),
        status=status,
    )

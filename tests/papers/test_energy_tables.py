import json

import pytest

from fixtures.cli import cli
from swtpm_timing import profiles, traces
from swtpm_timing._support import paths
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12
from tools.shipped_profiles import zaurus_fit


def test_table_1_and_the_two_ratios():
    result = json.loads(cli("reproduce", "energy", "--json").stdout)
    compared = 0
    for cell in result["cells"]:
        for unit in ("ms", "mj"):
            if cell[f"paper_{unit}"] and cell[f"our_{unit}"]:
                # Away from 20 bytes a cell is on a fitted line.
                tolerance = 1e-4 if cell["data_bytes"] in (None, 20) else 0.1
                assert cell[f"our_{unit}"] == pytest.approx(cell[f"paper_{unit}"], rel=tolerance)
                compared += 1
    assert compared > 130
    assert [ratio["paper"] for ratio in result["ratios"]] == [6.51, 6.75]
    for ratio in result["ratios"]:
        assert ratio["ours_with_init"] == pytest.approx(ratio["paper"], rel=0.02)


def test_the_shipped_profiles_are_what_the_fit_gives():
    for name, text in zaurus_fit.files().items():
        assert (paths.DATA / "profiles" / name).read_text() == text


def test_a_trace_carries_energy_which_scale_leaves_alone(owned):
    options = Options(scale=0.01)
    with swtpm.started("1.2", profiles.find("zaurus-ecc"), options, state=owned.state) as running:
        tpm = Tpm12(running.connection)
        tpm.seal(tpm.srk, bytes(20))
        records = running.records()
    assert (records[-1].charged_ms, records[-1].charged_mj) == (4.63, 1103)
    assert traces.summarize(records).charged_mj == pytest.approx(1103 + 2.38 + 0.48)

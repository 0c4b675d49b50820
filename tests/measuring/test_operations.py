import json

import pytest

from fixtures.cli import cli
from fixtures.tpms import send_paper_commands
from swtpm_timing import profiles
from swtpm_timing.measuring import operations
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12, Usage


def test_the_work_of_tpm12_operations_is_what_the_meter_sees(owned):
    with swtpm.started("1.2", profiles.find("instant"), state=owned.state) as running:
        tpm = Tpm12(running.connection)
        send_paper_commands(tpm, owned.material)
        tpm.get_random(32)
        tpm.extend(16, bytes(20))
        tpm.create_wrap_key(Usage.SIGNING)
        seen = {r.command: (r.variant, r.work.counts) for r in running.trace}
    for work, _ in operations.OPERATIONS.values():
        assert work is None or seen[work.command] == (work.variant, work.counts)


def test_compare_sets_both_versions_side_by_side(tmp_path):
    names = ["infineon-1.2", "infineon-slb9670"]
    output = cli("profiles", "compare", *names, "--json", "--plot", tmp_path / "chips.svg").stdout
    old, new = ({t["operation"]: t for t in chip["operations"]} for chip in json.loads(output))
    assert (old["sign, RSA-2048"]["mean_ms"], old["create, RSA-2048"]["basis"]) == (
        328.9,
        "assumed",
    )
    assert new["sign, RSA-2048"]["mean_ms"] == pytest.approx(188, rel=0.02)
    assert (new["sign, RSA-2048"]["basis"], new["unseal"]["basis"]) == ("measured", "derived")
    assert "sign, P-256" not in old
    assert all(name in (tmp_path / "chips.svg").read_text() for name in names)
    assert "?12" in cli("profiles", "compare", *names).stdout


def test_a_plot_needs_a_known_suffix(tmp_path):
    result = cli("profiles", "compare", "atmel-1.2", "--plot", tmp_path / "plot.txt", status=2)
    assert ".png" in result.stderr

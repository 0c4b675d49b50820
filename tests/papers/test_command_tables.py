import json

import pytest

from fixtures.cli import cli


def test_all_32_cells_are_charged_as_the_paper_has_them():
    cells = json.loads(cli("reproduce", "commands", "--mode", "account", "--json").stdout)
    assert len(cells) == 32
    for cell in cells:
        assert cell["paper_profile_ms"] == pytest.approx(cell["model_ms"], abs=2.0)
        assert cell["full_profile_ms"] == pytest.approx(cell["real_ms"], abs=1e-5)
    worst = max(cells, key=lambda cell: cell["real_ms"])
    assert (worst["chip"], worst["real_ms"], worst["model_ms"]) == ("stmicro", 1464.5, 1099.4)

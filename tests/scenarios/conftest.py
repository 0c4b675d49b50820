import shutil

import pytest

from swtpm_timing.scenarios import definition


@pytest.fixture
def own_scenario(tmp_path):
    """Makes a user's folder with sealed-storage's guest, so that nothing is built or booted."""

    def make(code):
        folder = tmp_path / "my scenarios" / "sealed-storage"
        shutil.copytree(definition.SHIPPED / "sealed-storage", folder)
        (folder / "scenario.py").write_text(code)
        return folder

    return make

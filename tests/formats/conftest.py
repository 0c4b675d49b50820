import shutil
from pathlib import Path

import pytest


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples of format 1."""
    return shutil.copytree(Path(__file__).with_name("1"), tmp_path / "1")

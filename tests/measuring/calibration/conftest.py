import pytest

from swtpm_timing.measuring.calibration.sampling import Plan


@pytest.fixture(scope="session")
def works20():
    return Plan(nv=True).works("2.0")


@pytest.fixture(scope="session")
def works12():
    return Plan(as_owner=True).works("1.2")

import pytest

from swtpm_timing._support.messages import quiet
from swtpm_timing.errors import Error
from swtpm_timing.guests import accelerator, steps

pytestmark = pytest.mark.vm


def test_the_probe_tells_a_boot_from_none():
    assert accelerator.boots("tcg", 300)
    assert not accelerator.boots("tcg", 0.001)


def test_a_step_that_fails_is_named_with_its_output():
    with pytest.raises(Error, match=r"Mixing failed:\n +out of flour"):
        steps.run("Mixing", ["sh", "-c", "echo out of flour; exit 3"], quiet)

"""Each shipped TPM 2.0 scenario under a persona of each vendor. Too long for CI."""

import pytest

from swtpm_timing.errors import Error
from swtpm_timing.options import Options

pytestmark = [pytest.mark.vm, pytest.mark.personas]

CHIPS = ("infineon-slb9665", "infineon-slb9670", "nuvoton-npct75x", "intel-ptt", "amd-ftpm")
SCENARIOS = {
    "luks-unlock": {},
    "oracle": {},
    "pcr-race": {"rounds": 2},
    "post-quantum": {},
    "sealed-storage": {},
    "ssl-attestation": {"sessions": 1, "clients": 1},
    "trusted-boot": {"baseline": False, "tamper": "nothing"},
    "voip": {"seconds": 1},
}
# `tpm2 create --key-context` needs a command that this chip lacks.
REFUSED = {("pcr-race", "infineon-slb9665"): r"Esys_CreateLoaded\(0xB0143\)"}


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("chip", CHIPS)
def test_it_works_or_fails_where_the_chip_would(run_scenario, name, chip):
    def run():
        options = Options(mode="account")
        return run_scenario(name, chip, "2.0", SCENARIOS[name], options)

    if (name, chip) in REFUSED:
        with pytest.raises(Error, match=REFUSED[name, chip]):
            run()
        return
    result = run()
    assert result.other_options == {"persona": True}
    assert result.tpm.charged_ms > 0

"""`calibrate` behind what real machines have in front of a TPM."""

import subprocess

import pytest

from fixtures.calibration import measured
from fixtures.cli import swtpm_timing
from swtpm_timing import profiles
from swtpm_timing.faults import Fault
from swtpm_timing.measuring import metered_work
from swtpm_timing.measuring.calibration.measuring import without_retries
from swtpm_timing.measuring.calibration.plan import Plan
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import Relay, TimedOutError, code_of
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.tpm12 import Tpm12

PLAN = Plan(samples=3, nv=True)
NAMES = ("GetRandom bytes=32", "NV_Write bytes=32", "Load key=ECC-NIST_P256", "ReadClock")
WORKS = {test: metered_work.load()[test] for test in map(Test.named, NAMES)}


def what_it_holds(connection):
    return [Tpm2(connection).handles(first) for first in (0x01000000, 0x02000000, 0x80000000)]


def test_a_tpm_that_limits_its_rate_of_nv_writes_is_waited_for():
    specs = [f"TPM2_NV_{name},answer=nv_rate,for_ms=50" for name in ("Write", "UndefineSpace")]
    with swtpm.started(
        "2.0", profiles.find("instant"), faults=[*map(Fault.from_spec, specs)]
    ) as tpm:
        assert measured(tpm.connection, WORKS, PLAN).taken.keys() == WORKS.keys()
        assert what_it_holds(tpm.connection) == [[], [], []]
        assert {record.command for record in tpm.records() if record.fault} == {
            "TPM2_NV_Write",
            "TPM2_NV_UndefineSpace",
        }


def test_a_tpm12_that_says_retry_is_asked_again():
    fault = Fault.from_spec("TPM_OIAP,answer=retry,nth=1")
    with swtpm.started("1.2", profiles.find("instant"), faults=[fault]) as tpm:
        Tpm12(tpm.connection).oiap()
        assert [record.rc for record in tpm.records()[1:]] == [0x800, 0]


class LosesOneResponse(Relay):
    def __init__(self, inner, code):
        super().__init__(inner)
        self.code = code

    def _exchange(self, request):
        response = super()._exchange(request)
        if code_of(request) == self.code:
            self.code = None
            raise TimedOutError("the kernel gave up")
        return response


@pytest.mark.parametrize("code", [Code.Load, Code.NV_DefineSpace, Code.NV_UndefineSpace])
def test_a_time_out_costs_one_test_and_leaves_nothing(code):
    with swtpm.started("2.0") as tpm:
        found = measured(LosesOneResponse(tpm.connection, code), WORKS, PLAN)
        assert (len(found.taken), [*found.skipped.values()]) == (3, ["the kernel gave up"])
        assert what_it_holds(tpm.connection) == [[], [], []]


def test_samples_that_linux_sent_twice_are_dropped_and_a_wide_spread_is_kept():
    assert without_retries([4.0, 28.3, 4.2, 4.1, 28.1, 72.5]) == [4.0, 4.2, 4.1]
    for real in ([4.0, 9.0, 4.1, 9.2], [600.0, 625.0, 650.0, 670.0, 700.0]):
        assert without_retries(real) == real


def test_tpm2_abrmd_is_refused(tmp_path):
    script = """
        tpm2-abrmd --session --allow-root --tcti="swtpm:path=$1" >/dev/null 2>&1 &
        trap "kill $!" EXIT
        until tpm2_getrandom -T tabrmd:bus_type=session 1 >/dev/null 2>&1; do sleep 0.1; done
        shift; "$@"
    """
    line = swtpm_timing("calibrate", "--tcti", "tabrmd:bus_type=session", "-o", tmp_path / "o.toml")
    with swtpm.started("2.0") as tpm:
        tpm.connection.close()
        command = ["dbus-run-session", "--", "sh", "-c", script, "sh", tpm.data_socket, *line]
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert (done.returncode, "behind tpm2-abrmd" in done.stderr) == (1, True), done.stderr
    assert not (tmp_path / "o.toml").exists()

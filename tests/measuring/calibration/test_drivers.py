"""`calibrate` behind what real machines have in front of a TPM."""

import errno
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from fixtures.calibration import measured
from fixtures.cli import swtpm_timing
from swtpm_timing import profiles
from swtpm_timing.faults import Fault
from swtpm_timing.measuring import workloads
from swtpm_timing.measuring.calibration.access import Secrets
from swtpm_timing.measuring.calibration.sampling import Plan, measure, without_retries
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.measuring.workloads.tpm12_steps import Material
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.capabilities import identify
from swtpm_timing.tpm.connection import Relay, TimedOutError, code_of, retried
from swtpm_timing.tpm.device import DeviceConnection, TctiConnection
from swtpm_timing.tpm.tpm2 import Code, Tpm2
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import frame, u32

PLAN = Plan(samples=3, nv=True)
NAMES = ("GetRandom bytes=32", "NV_Write bytes=32", "Load key=ECC-NIST_P256", "ReadClock")
WORKS = {test: workloads.shipped_work()[test] for test in map(Test.named, NAMES)}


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


class FailingDriver:
    """A device file whose chosen commands fail with EFAULT, before or after the TPM runs them."""

    def __init__(self, connection, fails=lambda _number, _code: False, *, runs_it=True):
        self.connection, self.fails, self.runs_it = connection, fails, runs_it
        self.codes = []

    def write(self, request):
        fails = self.fails(len(self.codes), code_of(request))
        self.codes.append(code_of(request))
        if self.runs_it or not fails:
            self.response = self.connection.transmit(request)
        if fails:
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))

    def read(self, _size):
        return self.response

    def device(self):
        device = DeviceConnection(Path(os.devnull))
        device.close()
        device.file = self
        return device


def each_failure(connection, calibrate, runs_it):
    """Calibrate with one error, at the first and at the last command of each kind."""
    clean = FailingDriver(connection)
    calibrate(clean.device())
    numbered = [(code, number) for number, code in enumerate(clean.codes)]
    for at in sorted({*dict(numbered).values(), *dict(reversed(numbered)).values()}):
        yield calibrate(
            FailingDriver(connection, lambda n, _, at=at: n == at, runs_it=runs_it).device()
        )


@pytest.mark.parametrize("runs_it", [True, False])
def test_one_error_of_the_driver_loses_nothing(runs_it):
    more = map(Test.named, ("HMAC_Start hash=SHA256", "PolicyPCR pcrs=8"))
    works = WORKS | {test: workloads.shipped_work()[test] for test in more}
    with swtpm.started("2.0") as tpm:
        chip = identify(tpm.connection)

        def calibrate(device):
            return measure(device, chip, works, PLAN, Secrets(), lambda _: None)

        for found in each_failure(tpm.connection, calibrate, runs_it):
            assert (found.taken.keys(), found.skipped) == (works.keys(), {})
            assert what_it_holds(tpm.connection) == [[], [], []]


def test_one_error_of_the_driver_loses_nothing_on_a_tpm12(owned, works12, monkeypatch):
    monkeypatch.setattr(Material, "create", lambda *_, **__: owned.material)  # keys are slow
    works = {test: works12[test] for test in (Test("TPM_Sign"), Test("TPM_LoadKey2"))}
    with swtpm.started("1.2", state=owned.state) as tpm:
        chip = identify(tpm.connection)

        def calibrate(device):
            return measure(device, chip, works, PLAN, Secrets(), lambda _: None)

        for found in each_failure(tpm.connection, calibrate, runs_it=True):
            assert (found.taken.keys(), found.skipped) == (works.keys(), {})
            held = [Tpm12(tpm.connection).capability(0x14, u32(kind)).rest for kind in (1, 2)]
            assert held == [bytes(2), bytes(2)]


def test_a_command_that_the_driver_always_fails_costs_only_its_test():
    with swtpm.started("2.0") as tpm:
        driver = FailingDriver(tpm.connection, lambda _, code: code == Code.Load)
        found = measured(driver.device(), WORKS, PLAN)
        assert (len(found.taken), [*found.skipped.values()]) == (3, ["/dev/null: Bad address"])
        assert what_it_holds(tpm.connection) == [[], [], []]


def test_a_tcti_works_again_after_it_lost_a_response(tmp_path):
    """The helper of the cmd TCTI first ends without answering, and then answers with an error."""
    script = tmp_path / "tpm"
    answer = "\\200\\1\\0\\0\\0\\12\\0\\0\\1\\0"
    script.write_text(
        f"head -c 10 >/dev/null; mkdir {tmp_path}/once 2>/dev/null && exit; printf '{answer}'; cat"
    )
    with closing(TctiConnection(f"cmd:exec sh {script}")) as tcti:
        assert code_of(retried(lambda: tcti.transmit(frame(0x8001, Code.ReadClock)))) == 0x100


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

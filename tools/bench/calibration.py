"""`calibrate` against a timed swtpm whose profile it is not told, by the real clock."""

import subprocess
import sys
import tempfile
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.calibration.sampling import Plan
from swtpm_timing.options import Options
from swtpm_timing.profiles import Profile
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12
from tools.bench.result import Result

# The mean of a few searches for primes is a matter of chance, so the swtpm does not vary. A persona
# would refuse some of the tests.
_MEAN = Options(variance="mean", persona=False)
_CHIPS = {"1.2": "infineon-1.2", "2.0": "infineon-slb9670-7.85"}
_PLAN = Plan(samples=5, key_samples=1, as_owner=True)
_SHARE, _LEAST_MS = 0.02, 0.3


def run() -> list[Result]:
    return [_recovery(version, profiles.find(name)) for version, name in _CHIPS.items()]


def _recovery(version: str, truth: Profile) -> Result:
    pricers = compiler.pricer(truth, _MEAN), compiler.pricer(_calibrated(version, truth), _MEAN)
    shares = []
    for work in _PLAN.works(version).values():
        true_ms, found_ms = (pricer.charge(work).time_ms for pricer in pricers)
        shares.append(abs(found_ms - true_ms) / max(_SHARE * true_ms, _LEAST_MS))
    name = f"calibrate {truth.name}, worst of {len(shares)} tests"
    return Result(name, None, max(shares), "x (2% or 0.3 ms)", "<= 1", max(shares) <= 1)


def _calibrated(version: str, truth: Profile) -> Profile:
    with (
        tempfile.TemporaryDirectory() as folder,
        swtpm.started(version, truth, _MEAN, trace=False) as running,
    ):
        if version == "1.2":
            Tpm12.owned(running.connection)
        running.connection.close()
        output = Path(folder, "found.toml")
        command = [
            *(sys.executable, "-m", "swtpm_timing", "calibrate", f"--output={output}"),
            *(f"--device={running.data_socket}", "--owner-secret=well-known"),
            *(f"--samples={_PLAN.samples}", f"--key-samples={_PLAN.key_samples}"),
        ]
        subprocess.run(command, check=True, capture_output=True)
        return profiles.load(output)

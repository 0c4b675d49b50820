"""Finds out what work each test is, by running it on a swtpm with the plugin's meter."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import Recorder
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.tpm.tpm2_templates import UnknownAlgorithmError
from swtpm_timing.tpm.wire import TpmError
from swtpm_timing.tpm.workloads.recipes import prepared
from swtpm_timing.tpm.workloads.workbench import Test, Workbench


def metered(tests: Iterable[Test]) -> dict[Test, Work]:
    """Return the work of each test. Those that libtpms cannot do are left out."""
    numbers = {}
    with swtpm.started("2.0", profiles.find("instant"), Options(mode="account")) as emulator:
        recorder = Recorder(emulator.connection)
        with Workbench.on(Tpm2(recorder)) as bench:
            for test in dict.fromkeys(tests):
                with suppress(TpmError, UnknownAlgorithmError), prepared(bench, test) as step:
                    step()
                    numbers[test] = recorder.latest[test.code].number
        records = emulator.records()[-recorder.count :]
    return {test: replace(records[number].work, idle_ms=0.0) for test, number in numbers.items()}

"""Finds out what work each test is, by running it on a swtpm with the plugin's meter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial

from swtpm_timing import profiles
from swtpm_timing.measuring.workloads.recipes import prepared
from swtpm_timing.measuring.workloads.tpm12_steps import Workbench12
from swtpm_timing.measuring.workloads.workbench import Step, Test, Workbench
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import Connection, Recorder
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.tpm.tpm2_templates import UnknownAlgorithmError
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import TpmError

Prepare = Callable[[Test], AbstractContextManager[Step]]


def metered(tests: Iterable[Test], tpm_version: str = "2.0") -> dict[Test, Work]:
    """Return the work of each test. Those that libtpms cannot do are left out."""
    numbers = {}
    with swtpm.started(tpm_version, profiles.find("instant"), Options(mode="account")) as emulator:
        recorder = Recorder(emulator.connection)
        with set_up(recorder, tpm_version) as prepare:
            for test in dict.fromkeys(tests):
                with suppress(TpmError, UnknownAlgorithmError), prepare(test) as step:
                    step()
                    numbers[test] = recorder.latest[test.code].number
        records = emulator.records()[-recorder.count :]
    return {test: replace(records[number].work, idle_ms=0.0) for test, number in numbers.items()}


@contextmanager
def set_up(emulator: Connection, tpm_version: str) -> Iterator[Prepare]:
    """Make a blank emulator ready for tests, and yield what prepares each."""
    if tpm_version == "2.0":
        with Workbench.on(Tpm2(emulator)) as bench:
            yield partial(prepared, bench)
    else:
        with Workbench12.on(Tpm12.owned(emulator), as_owner=True) as bench12:
            yield bench12.prepared

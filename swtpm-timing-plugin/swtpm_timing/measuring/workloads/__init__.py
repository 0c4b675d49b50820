"""The tests that chips are timed by. One recipe serves a real TPM and the meter alike."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

import msgspec

from swtpm_timing import profiles
from swtpm_timing.measuring.workloads.tpm2_steps import prepared
from swtpm_timing.measuring.workloads.tpm12_steps import Workbench12
from swtpm_timing.measuring.workloads.workbench import (
    ALGTEST,
    CATALOGUE,
    FURTHER,
    Step,
    Test,
    Workbench,
)
from swtpm_timing.options import Options
from swtpm_timing.pricing import Work
from swtpm_timing.profiles import store
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.connection import Connection, Recorder
from swtpm_timing.tpm.tpm2 import Tpm2, UnknownAlgorithmError
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import TpmError

__all__ = ["ALGTEST", "CATALOGUE", "FURTHER", "Test", "Workbench", "metered", "prepared"]

Prepare = Callable[[Test], AbstractContextManager[Step]]


WORK_FILE = store.FOLDER / "work.jsonl"


def metered(tests: Iterable[Test], tpm_version: str = "2.0") -> dict[Test, Work]:
    """Return the work of each test. Those that libtpms cannot do are left out."""
    numbers = {}
    with swtpm.started(tpm_version, profiles.find("instant"), Options(mode="account")) as emulator:
        recorder = Recorder(emulator.connection)
        prepare = set_up(recorder, tpm_version)
        for test in dict.fromkeys(tests):
            with suppress(TpmError, UnknownAlgorithmError), prepare(test) as step:
                step()
                numbers[test] = recorder.latest[test.code].number
        records = emulator.records()[-recorder.count :]
    return {test: replace(records[number].work, idle_ms=0.0) for test, number in numbers.items()}


def set_up(emulator: Connection, tpm_version: str) -> Prepare:
    """Make a blank emulator ready for tests, and return what prepares each."""
    if tpm_version == "2.0":
        return partial(prepared, Workbench(Tpm2(emulator)))
    return Workbench12.on(Tpm12.owned(emulator), as_owner=True).prepared


def shipped_work() -> dict[Test, Work]:
    lines = msgspec.json.Decoder(tuple[str, Work]).decode_lines(WORK_FILE.read_bytes())
    return {Test(work.command, parameters): work for parameters, work in lines}


def encode_work(works: Mapping[Test, Work]) -> bytes:
    return msgspec.json.Encoder().encode_lines(
        [(test.parameters, work) for test, work in works.items()]
    )

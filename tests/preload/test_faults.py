"""Injected faults."""

import hashlib
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.cli import cli
from swtpm_timing import profiles, traces
from swtpm_timing.errors import InputError
from swtpm_timing.faults import ANSWERS, Fault
from swtpm_timing.options import Options
from swtpm_timing.pricing import COMMANDS
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import TpmError, call, frame, u16, u32
from tools.bench.common import GET_RANDOM, flat_profile

READ_CLOCK = frame(0x8001, 0x181)


def started(version, *specs, **options):
    faults = [Fault.from_spec(spec) for spec in specs]
    return swtpm.started(version, flat_profile(1), Options(**options), faults=faults)


def test_a_stall_strikes_the_nth_time_and_is_no_part_of_the_charge():
    with started("2.0", "TPM2_GetRandom,stall_ms=200,nth=2") as tpm:
        for request in (GET_RANDOM, READ_CLOCK, GET_RANDOM):
            response = tpm.connection.transmit(request)
        assert tpm.connection.last_ms >= 201
        assert len(response) == 44
        tpm.connection.transmit(GET_RANDOM)
        records = tpm.records()[1:]
        assert tpm.trace.header["faults"] == ["TPM2_GetRandom,stall_ms=200,nth=2"]
    assert [(r.fault, r.stall_ms) for r in records] == [
        (None, 0),
        (None, 0),
        ("stall", 200),
        (None, 0),
    ]
    assert {r.charged_ms for r in records} == {1}
    assert traces.summarize(records).stall_ms == 200


@pytest.mark.parametrize(
    ("answer", "tpm2_rc", "tpm12_rc"),
    [
        ("RETRY", 0x922, 0x800),
        ("testing", 0x90A, 0x802),
        ("yielded", 0x908, 0x800),
        ("TPM_RC_NV_RATE", 0x920, 0x800),
    ],
)
def test_an_answered_command_is_not_run(answer, tpm2_rc, tpm12_rc):
    with started("1.2", f"tpm_extend,answer={answer},nth=1") as running:
        tpm = Tpm12(running.connection)
        with pytest.raises(TpmError) as refusal:
            call(running.connection, 0xC1, 0x14, u32(16) + b"x" * 20)  # Tpm12 would ask again.
        assert refusal.value.rc == tpm12_rc
        assert tpm.pcr_read(16) == bytes(20)
        assert tpm.extend(16, b"x" * 20) != bytes(20)
        assert running.records()[1].fault in answer.lower()
    with started("2.0", f"TPM2_GetRandom,answer={answer}") as running:
        assert running.connection.transmit(GET_RANDOM) == frame(0x8001, tpm2_rc)
        assert running.connection.transmit(READ_CLOCK)[6:10] == u32(0)


def test_the_very_first_command_can_be_answered():
    with started("2.0", "*,answer=testing,nth=1") as tpm:
        assert tpm.connection.transmit(frame(0x8001, 0x144, u16(0))) == frame(0x8001, 0)
        assert [r.rc for r in tpm.records()] == [0x90A, 0]


def test_a_probability_follows_the_seed():
    def struck(seed):
        with started(
            "2.0", "TPM2_GetRandom,answer=retry,probability=0.25", seed=seed, mode="account"
        ) as tpm:
            return [len(tpm.connection.transmit(GET_RANDOM)) == 10 for _ in range(1000)]

    first = struck(1)
    assert first == struck(1) != struck(2)
    assert 200 < sum(first) < 300


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("TPM2_GetRandon,stall_ms=1", "did you mean TPM2_GetRandom?"),
        ("TPM2_Sign", "needs stall_ms or answer"),
        ("stall_ms=1", "needs a command"),
        ("TPM2_Sign,retry", "write it like"),
        ("TPM2_Sign,stall=1", "did you mean stall_ms?"),
        ("TPM2_Sign,stall_ms=3s", "stall_ms must be a number"),
        ("TPM2_Sign,stall_ms=nan", "stall_ms must be above 0"),
        ("TPM2_Sign,answer=no", "answer must be one of"),
        ("TPM2_Sign,answer=retry,nth=0", "nth counts from 1"),
        ("TPM2_Sign,answer=retry,probability=2", "probability must be from 0 to 1"),
        ("TPM2_Sign,answer=retry,nth=1,probability=1", "not both"),
    ],
)
def test_a_mistake_is_named(spec, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        Fault.from_spec(spec)


@pytest.mark.parametrize(
    ("specs", "cause"),
    [(["TPM2_Sign,stall_ms=1"], "a TPM 1.2 has no such"), (["*,stall_ms=1"] * 17, "at most 16")],
)
def test_run_refuses_faults_that_it_cannot_inject(specs, cause):
    flags = [f"--fault={spec}" for spec in specs]
    assert cause in cli("run", "--profile", "instant", *flags, "swtpm", "socket", status=2).stderr


@settings(derandomize=True)
@given(
    st.builds(
        Fault,
        st.sampled_from(COMMANDS),
        stall_ms=st.floats(0.001, 1e6),
        answer=st.sampled_from([None, *ANSWERS]),
        probability=st.none() | st.floats(0, 1),
    )
)
def test_a_fault_reads_back_as_it_is_written(fault):
    assert Fault.from_spec(str(fault)) == Fault.parse(fault.attributes) == fault


def test_for_ms_begins_at_the_nth_command_and_then_ends():
    fault = Fault.from_spec("TPM2_GetRandom,answer=retry,nth=2,for_ms=200")
    assert Fault.from_spec(str(fault)) == fault
    with swtpm.started("2.0", profiles.find("instant"), faults=[fault]) as tpm:
        for pause_s in (0.3, 0, 0, 0.25, 0):
            tpm.connection.transmit(frame(0x8001, 0x17B, u16(1)))
            time.sleep(pause_s)
        _, first, second, *later = tpm.records()
    assert (first.rc, second.rc, later[-1].rc) == (0, 0x922, 0)
    assert all(
        bool(r.rc) == (r.time - second.time < 0.2)
        for r in later
        if abs(r.time - second.time - 0.2) > 0.01
    )


def test_extend_pcr_on_a_tpm12_is_done_first_and_costs_nothing():
    fault = Fault.from_spec("TPM_PcrRead,extend_pcr=10,nth=2")
    with swtpm.started("1.2", profiles.find("instant"), faults=[fault]) as tpm:
        values = [tpm.connection.transmit(frame(0xC1, 0x15, u32(10)))[10:] for _ in range(3)]
        assert [record.ops for record in tpm.records()[1:]] == [{}] * 3
    assert values == [bytes(20), *[hashlib.sha1(bytes(40)).digest()] * 2]
    with pytest.raises(InputError, match="from 0 to 16, or 23"):
        Fault.from_spec("TPM2_Unseal,extend_pcr=17")

"""Calibration leaves somebody's TPM as it was. The trace and the TPM itself are the witnesses."""

import hashlib
import os
import signal
from contextlib import suppress

import pytest

from fixtures.calibration import chip, measured
from swtpm_timing.errors import Error
from swtpm_timing.measuring.calibration.access import Secrets, secret_of
from swtpm_timing.measuring.calibration.guards import Guard12, Guard20, UnsafeCommandError
from swtpm_timing.measuring.calibration.sampling import Plan, uses_nv
from swtpm_timing.measuring.workloads.tpm12_steps import OWNERS_TESTS
from swtpm_timing.tpm import tpm2 as templates
from swtpm_timing.tpm.connection import Relay, code_of
from swtpm_timing.tpm.tpm2 import EMPTY, NULL_HIERARCHY, OWNER, Code, Tpm2, creation, sized
from swtpm_timing.tpm.tpm12 import WELL_KNOWN_SECRET, Tpm12
from swtpm_timing.tpm.wire import DEBUG_PCR, TpmError, frame, u8, u16, u32

ONCE = Plan(samples=1, key_samples=1, nv=True)
THEIR_INDEX = 0x01BF7A00
HANDLE_TYPES = (0x01, 0x02, 0x03, 0x80, 0x81)
PARENT = templates.storage("ECC-NIST_P256")


def define_index(tpm, index=THEIR_INDEX, attributes=0x02040004):
    public = u32(index) + templates.SHA256 + u32(attributes) + EMPTY + u16(8)
    tpm.call(Code.NV_DefineSpace, EMPTY + sized(public), authorized=[OWNER])


def start_session(tpm):
    parameters = sized(bytes(32)) + EMPTY + u8(0) + templates.NULL + templates.SHA256
    return tpm.call(Code.StartAuthSession, parameters, handles=2 * [NULL_HIERARCHY]).number(4)


def holdings20(connection):
    tpm, lockout_counter = Tpm2(connection), 0x20E
    selections = (
        u32(1) + templates.SHA256 + u8(3) + (1 << pcr).to_bytes(3, "little")
        for pcr in range(24)
        if pcr != DEBUG_PCR
    )
    return (
        [tpm.handles(kind << 24) for kind in HANDLE_TYPES],
        [tpm.call(Code.PCR_Read, selection).rest[4:] for selection in selections],
        tpm.properties(0x200, 1),
        tpm.properties(lockout_counter, 1),
    )


def holdings12(connection):
    tpm = Tpm12(connection)
    return (
        [tpm.capability(0x14, u32(resource)).rest for resource in (1, 2)],
        [tpm.pcr_read(pcr) for pcr in range(24) if pcr != DEBUG_PCR],
        tpm.capability(0x19, u16(1)).rest,
    )


def wrong_secrets(connection):
    return sum(record.rc in (0x01, 0x1D) for record in connection.running.records())


def test_a_tpm2_in_use_is_left_as_it_was_and_nv_is_not_written():
    plan = Plan(samples=1, key_samples=1)
    with chip("instant", "2.0") as connection:
        tpm, evict_control = Tpm2(connection), 0x120
        made = tpm.call(Code.CreatePrimary, creation(PARENT) + EMPTY + u32(0), authorized=[OWNER])
        with tpm.flushing(made.number(4)) as key:
            tpm.call(evict_control, u32(0x81000001), authorized=[OWNER], handles=[key])
        start_session(tpm)
        before = holdings20(connection)
        start = len(connection.running.records())
        found = measured(connection, plan.works("2.0"), plan)
        records = connection.running.records()[start:]
        assert holdings20(connection) == before
    assert len(found.taken) > 60
    assert not [record for record in records if "nv_write" in record.ops or "NV" in record.command]


class LinuxWithSessions(Relay):
    """After each command, it needs room for a key and a session of its own."""

    def __init__(self, inner):
        super().__init__(inner)
        self.tpm = Tpm2(inner)
        with self.tpm.flushing(self.tpm.create_primary(PARENT)) as key:
            self.context = self.tpm.call(Code.ContextSave, handles=[key]).rest
        self.is_disabled = False

    def _exchange(self, request):
        response = super()._exchange(request)
        try:
            with self.tpm.flushing(self.tpm.call(Code.ContextLoad, self.context).number(4)):
                self.tpm.flush(start_session(self.tpm))
        except TpmError:
            self.is_disabled = True
        return response


def test_every_test_leaves_linux_its_slots():
    plan = Plan(samples=1, key_samples=0, nv=True, everything=True)
    works = {test: work for test, work in plan.works("2.0").items() if "3072" not in str(test)}
    with chip("instant", "2.0") as connection:
        linux = LinuxWithSessions(connection)
        found = measured(linux, works, plan)
    assert not linux.is_disabled
    assert found.taken.keys() == works.keys()
    assert "TPM2_HMAC_Start" in {test.command for test in works}


@pytest.mark.parametrize("loaded", ["key", "sessions"])
def test_a_tpm_with_too_few_free_slots_is_refused(loaded, works20):
    with chip("instant", "2.0") as connection:
        linux, tpm = LinuxWithSessions(connection), Tpm2(connection)
        if loaded == "key":
            tpm.create_primary(PARENT)
        else:
            start_session(tpm), start_session(tpm)
        with pytest.raises(Error, match="tpm2_flushcontext"):
            measured(linux, works20, ONCE)
    assert not linux.is_disabled


def test_the_guard_keeps_the_last_slot_of_each_kind():
    with chip("instant", "2.0") as connection:
        tpm = Tpm2(Guard20(connection))
        saved = tpm.call(Code.ContextSave, handles=[tpm.create_primary(PARENT)]).rest
        tpm.create_primary(PARENT)
        start_session(tpm), start_session(tpm)
        for attempt in (
            lambda: tpm.create_primary(PARENT),
            lambda: tpm.call(Code.ContextLoad, saved),
            lambda: tpm.call(Code.HashSequenceStart, EMPTY + templates.SHA256),
            lambda: start_session(tpm),
        ):
            with pytest.raises(UnsafeCommandError):
                attempt()


def test_nv_is_timed_on_an_index_of_its_own_and_sparingly(works20):
    works = {test: work for test, work in works20.items() if uses_nv(test)}
    with chip("instant", "2.0") as connection:
        define_index(Tpm2(connection))
        before = holdings20(connection)
        found = measured(connection, works, Plan(samples=1000, nv=True))
        assert holdings20(connection) == before
        writes = sum(record.ops.get("nv_write", 0) for record in connection.running.records())
    assert found.taken.keys() == works.keys()
    assert 0 < writes < 100


def test_nv_is_refused_without_trying_the_owners_password(works20):
    with chip("instant", "2.0") as connection:
        hierarchy_change_auth = 0x129
        Tpm2(connection).call(hierarchy_change_auth, sized(b"secret"), authorized=[OWNER])
        with pytest.raises(Error, match="owner has a password"):
            measured(connection, works20, ONCE)
        assert {one.command for one in connection.running.records() if one.rc} == {"TPM2_TestParms"}


class Saboteur(Relay):
    """Acts as each response arrives, from the first one to a given command on."""

    def __init__(self, inner, code, act):
        super().__init__(inner)
        self.code, self.act, self.seen = code, act, False

    def _exchange(self, request):
        response = super()._exchange(request)
        self.seen |= code_of(request) == self.code
        if self.seen:
            self.act()
        return response


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(autouse=True)
def _ctrl_c_is_heeded():
    """A shell starts a background job with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "code", [Code.CreatePrimary, Code.Load, Code.StartAuthSession, Code.NV_DefineSpace]
)
def test_ctrl_c_again_and_again_while_a_handle_is_on_its_way(code, works20):
    works = {test: work for test, work in works20.items() if "RSA" not in test.parameters}
    with chip("instant", "2.0") as connection:
        before = holdings20(connection)
        with pytest.raises(KeyboardInterrupt):
            measured(Saboteur(connection, code, press_ctrl_c), works, ONCE)
        assert holdings20(connection) == before


class Refuser(Relay):
    """A TPM that lacks a command."""

    def _exchange(self, request):
        if code_of(request) == Code.SequenceComplete:
            return frame(0x8001, 0x143)
        return super()._exchange(request)


def test_a_test_that_fails_half_way_is_skipped_and_leaves_nothing(works20):
    works = {test: work for test, work in works20.items() if "RSA" not in test.parameters}
    with chip("instant", "2.0") as connection:
        before = holdings20(connection)
        found = measured(Refuser(connection), works, ONCE)
        assert holdings20(connection) == before
    assert {test.command: why for test, why in found.skipped.items()} == {
        "TPM2_SequenceComplete": "the TPM answered 0x143"
    }


def test_the_guard_of_a_tpm2_sends_nothing_harmful():
    with chip("instant", "2.0") as connection:
        theirs = Tpm2(connection).create_primary(PARENT)
        define_index(Tpm2(connection))
        tpm, with_nv = Tpm2(Guard20(connection)), Tpm2(Guard20(connection, nv=True))
        protected = PARENT[:4] + u32(int.from_bytes(PARENT[4:8]) & ~templates.NO_DA) + PARENT[8:]
        extension = u32(1) + templates.SHA256 + bytes(32)
        unlisted = [code for code in range(0x11F, 0x1A0) if code not in list(Code)]
        attempts = [
            *(lambda code=code: with_nv.call(code, handles=[NULL_HIERARCHY]) for code in unlisted),
            lambda: tpm.call(Code.PCR_Extend, extension, authorized=[7]),
            lambda: tpm.call(Code.PCR_Event, sized(b"event"), authorized=[23]),
            lambda: tpm.flush(theirs),
            lambda: tpm.create(theirs, templates.ordinary("HMAC-SHA256")),
            lambda: tpm.create_primary(protected),
            lambda: tpm.call(Code.CreatePrimary, creation(PARENT), authorized=[OWNER]),
            lambda: tpm.call(Code.PolicySecret, authorized=[0x4000000A], handles=[0x03000000]),
            lambda: tpm.call(Code.StartAuthSession, handles=[NULL_HIERARCHY, theirs]),
            lambda: define_index(tpm, THEIR_INDEX + 1),
            lambda: define_index(with_nv, THEIR_INDEX + 1, attributes=0x00040004),
            lambda: with_nv.call(Code.NV_Write, authorized=[THEIR_INDEX], handles=[THEIR_INDEX]),
            lambda: with_nv.call(Code.NV_UndefineSpace, authorized=[OWNER], handles=[THEIR_INDEX]),
        ]
        sent = len(connection.running.records())
        for attempt in attempts:
            with pytest.raises(UnsafeCommandError):
                attempt()
        assert len(connection.running.records()) == sent


def test_the_guard_of_a_tpm12_sends_nothing_harmful(owned):
    owner_clear, force_clear, take_ownership, change_auth_owner = 0x5B, 0x5D, 0x0D, 0x10
    nv_define, nv_write, pcr_reset, create_counter = 0xCC, 0xCD, 0xC8, 0xDC
    with chip("instant", "1.2", state=owned.state) as connection:
        theirs = Tpm12(connection).load_key(owned.material.signing)
        tpm = Tpm12(Guard12(connection))
        ordinals = [owner_clear, force_clear, take_ownership, change_auth_owner]
        ordinals += [nv_define, nv_write, pcr_reset, create_counter]
        sent = len(connection.running.records())
        for attempt in [
            *(lambda ordinal=ordinal: tpm.call(ordinal) for ordinal in ordinals),
            lambda: tpm.extend(7, bytes(20)),
            lambda: tpm.flush_key(theirs),
        ]:
            with pytest.raises(UnsafeCommandError):
                attempt()
        assert len(connection.running.records()) == sent


def test_a_tpm12_in_use_is_left_as_it_was_and_sees_no_wrong_secret(owned, works12):
    with chip("instant", "1.2", state=owned.state) as connection:
        Tpm12(connection).load_key(owned.material.signing)
        before = holdings12(connection)
        measured(connection, works12, ONCE, Secrets(owner=WELL_KNOWN_SECRET))
        assert holdings12(connection) == before
        assert wrong_secrets(connection) == 0
        assert any(record.rc and record.ops for record in connection.running.records())


def test_ctrl_c_leaves_nothing_in_a_tpm12(owned, works12):
    with chip("instant", "1.2", state=owned.state) as connection:
        before = holdings12(connection)
        with pytest.raises(KeyboardInterrupt):
            measured(Saboteur(connection, 0x41, press_ctrl_c), works12, ONCE)
        assert holdings12(connection) == before


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        (Secrets(srk=secret_of("guess")), "storage root key"),
        (Secrets(owner=secret_of("guess")), "owner's secret"),
    ],
)
def test_a_wrong_secret_is_tried_once(secrets, message, owned, works12):
    with chip("instant", "1.2", state=owned.state) as connection:
        handles = holdings12(connection)[0]
        with pytest.raises(Error, match=message):
            measured(connection, works12, ONCE, secrets)
        assert wrong_secrets(connection) == 1
        assert holdings12(connection)[0] == handles


def test_no_secret_is_tried_on_a_tpm12_that_is_near_its_lockout(owned, works12):
    with chip("instant", "1.2", state=owned.state) as connection:
        stranger = Tpm12(connection, srk_secret=secret_of("guess"))
        for _ in range(4):
            with suppress(TpmError):
                stranger.seal(stranger.srk, b"data")
        with pytest.raises(Error, match="locked out, or so near"):
            measured(connection, works12, ONCE, Secrets(srk=secret_of("guess")))
        assert wrong_secrets(connection) == 4


def test_a_tpm12_without_owner_keeps_none_and_swtpm_setups_secret_is_well_known(works12):
    with chip("instant", "1.2") as connection:
        with pytest.raises(Error, match="has no owner"):
            measured(connection, works12, ONCE)
        secret = hashlib.sha1(WELL_KNOWN_SECRET).digest()
        tpm = Tpm12(connection, secret, secret)
        tpm.take_ownership(tpm.create_endorsement_key())
        works = {test: works12[test] for test in OWNERS_TESTS}
        found = measured(connection, works, ONCE, Secrets(owner=WELL_KNOWN_SECRET))
    assert found.taken.keys() == works.keys()

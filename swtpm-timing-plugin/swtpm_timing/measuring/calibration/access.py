"""Gets a TPM ready for its tests, behind its guard, or says why it cannot be.

Behind /dev/tpmrm0, every key and session is loaded before each command and saved
after it. That can take longer than the command, and a guest's kernel will do it all again, so it
must not be in the profile. A trivial command, sent just before and after, shows how long it takes.
"""

import hashlib
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from swtpm_timing.errors import Error
from swtpm_timing.measuring.calibration.guards import WRONG_SECRET, Guard12, Guard20
from swtpm_timing.measuring.workloads import Prepare, Workbench, prepared
from swtpm_timing.measuring.workloads.tpm12_steps import Workbench12
from swtpm_timing.tpm.capabilities import Chip
from swtpm_timing.tpm.connection import Connection, Recorder, Relay, code_of
from swtpm_timing.tpm.tpm2 import MAKES_HANDLE, Code, Tpm2
from swtpm_timing.tpm.tpm12 import WELL_KNOWN_SECRET, Tpm12
from swtpm_timing.tpm.wire import TpmError, u16, u32

_PROBES = 15
_LEAST_MS = 0.3
_LEAST_RATIO = 2  # one key takes three more commands, none of them trivial

CHANGES_HANDLES = MAKES_HANDLE | {Code.SequenceComplete, Code.FlushContext}
"""For these the correction is an estimate: it takes a load to be as long as a save."""


_PROPERTY_PERMANENT, _OWNER_HAS_PASSWORD = 0x200, 1
_CAPABILITY_PROPERTY, _PROPERTY_OWNER = 0x05, 0x111
_CAPABILITY_LOCKOUT, _TAG_LOCKOUT_COUNTS, _ENTITY_KEY = 0x19, 0x37, 1
_OBJECTS_NEEDED = 2  # a key and its parent
_SWITCHED_OFF = (0x06, 0x07)  # TPM_DEACTIVATED, TPM_DISABLED
# A TPM numbers its objects from 0x80000000 up, and Linux from 0x80ffffff down.
_ABRMDS_HANDLES = range(0x800000FF, 0x80FF0000)


def _probe_ms(connection: Connection) -> float:
    Tpm2(connection).properties(0x100, 1)
    return connection.last_ms


def _usual_ms(connection: Connection) -> float:
    return statistics.median(_probe_ms(connection) for _ in range(_PROBES))


class Unswapped(Relay):
    """Make it while nothing is loaded, and call `detect` once something is."""

    def __init__(self, inner: Connection) -> None:
        super().__init__(inner)
        self.swaps = False
        self.timed_code = 0
        self._bare_ms = _usual_ms(inner)

    def detect(self) -> None:
        least_ms = max(_LEAST_RATIO * self._bare_ms, self._bare_ms + _LEAST_MS)
        self.swaps = all(_probe_ms(self.inner) > least_ms for _ in range(_PROBES))

    def _exchange(self, request: bytes) -> bytes:
        if not self.swaps or code_of(request) != self.timed_code:
            return super()._exchange(request)
        before_ms = _probe_ms(self.inner)
        response = super()._exchange(request)
        swapping_ms = (before_ms + _probe_ms(self.inner)) / 2 - self._bare_ms
        self.last_ms = max(self.last_ms - swapping_ms, self._bare_ms / 2)
        return response


@dataclass(frozen=True)
class Secrets:
    """Those of a TPM 1.2. Without the owner's, the tests that need it are left out."""

    srk: bytes = field(default=WELL_KNOWN_SECRET, repr=False)
    owner: bytes | None = field(default=None, repr=False)


def secret_of(password: str) -> bytes:
    """Return the secret that tpm-tools and swtpm_setup make of a password."""
    return hashlib.sha1(password.encode()).digest()


@dataclass(frozen=True)
class Access:
    prepare: Prepare
    recorder: Recorder
    tidy: Callable[[], None]
    unswapped: Unswapped | None = None


@contextmanager
def to_tpm2(connection: Connection, *, nv: bool) -> Iterator[Access]:
    guard = Guard20(connection, nv=nv)
    permanent = Tpm2(guard).properties(_PROPERTY_PERMANENT, 1).get(_PROPERTY_PERMANENT, 0)
    if nv and permanent & _OWNER_HAS_PASSWORD:
        raise Error("the TPM's owner has a password, so no NV index can be made; leave out --nv")
    if guard.room(sessions=False) < _OBJECTS_NEEDED or guard.room(sessions=True) < 1:
        raise Error(
            "other programs have left keys or sessions in this TPM, so the tests would take the"
            " last slot, which Linux needs; flush them with `tpm2_flushcontext -t -l`, or use"
            " /dev/tpmrm0"
        )
    unswapped = Unswapped(guard)
    recorder = Recorder(unswapped)
    bench = Workbench(Tpm2(recorder))

    def tidy() -> None:
        guard.remove_leftovers(keep=[bench.loaded_parent or 0])
        if bench.loaded_parent not in guard.handles:
            bench.loaded_parent = None

    try:
        if bench.parent in _ABRMDS_HANDLES:
            raise Error(
                "this TPM is behind tpm2-abrmd, whose swaps would count as the chip's time;"
                " leave out --tcti, to use /dev/tpmrm0"
            )
        unswapped.detect()
        yield Access(partial(prepared, bench), recorder, tidy, unswapped)
    finally:
        guard.remove_leftovers()


@contextmanager
def to_tpm12(connection: Connection, chip: Chip, secrets: Secrets) -> Iterator[Access]:
    # swtpm_setup's well-known secret is the digest of everyone else's. swtpm says it is IBM's.
    emulated = chip.manufacturer == "IBM" and secrets.srk == WELL_KNOWN_SECRET
    candidates = [secrets.srk, *([hashlib.sha1(secrets.srk).digest()] if emulated else [])]
    guard = Guard12(connection, tries=len(candidates))
    recorder = Recorder(guard)
    try:
        _check_state(Tpm12(guard), len(candidates))
        srk = _srk_secret(guard, candidates)
        guard.tries = 1
        owner = srk if emulated and secrets.owner == WELL_KNOWN_SECRET else secrets.owner
        tpm = Tpm12(recorder, owner or WELL_KNOWN_SECRET, srk)
        bench = Workbench12.on(tpm, as_owner=owner is not None)
        tidy = partial(guard.remove_leftovers, keep=[bench.signing.handle, bench.binding.handle])
        yield Access(bench.prepared, recorder, tidy)
    except TpmError as error:
        if error.rc in WRONG_SECRET:
            raise Error("the TPM refused the owner's secret; leave out --owner-secret") from None
        if error.rc in _SWITCHED_OFF:
            raise Error("the TPM is switched off; enable it in the firmware's settings") from None
        raise
    finally:
        guard.remove_leftovers()


def _check_state(tpm: Tpm12, tries: int) -> None:
    if not tpm.capability(_CAPABILITY_PROPERTY, u32(_PROPERTY_OWNER)).number(1):
        raise Error(
            "this TPM 1.2 has no owner, and so no key to work under; calibrate never takes"
            " ownership, but `tpm_takeownership -z` does"
        )
    try:
        lockout = tpm.capability(_CAPABILITY_LOCKOUT, u16(_ENTITY_KEY))
    except TpmError:  # a TPM need not report it
        return
    has_counts, locked = lockout.number(2) == _TAG_LOCKOUT_COUNTS, lockout.number(1)
    count, threshold = (lockout.number(2), lockout.number(2)) if has_counts else (0, 0)
    if locked or (count and count + tries >= threshold > 0):
        raise Error(
            "this TPM is locked out, or so near to it that no secret will be tried;"
            " wait, or run `tpm_resetdalock`"
        )


def _srk_secret(connection: Connection, candidates: list[bytes]) -> bytes:
    for secret in candidates:
        tpm = Tpm12(connection, srk_secret=secret)
        try:
            tpm.seal(tpm.srk, b"test")
        except TpmError as error:
            if error.rc not in WRONG_SECRET:
                raise
        else:
            return secret
    raise Error(
        "the TPM refused the secret of its storage root key; give the password with"
        " `--srk-secret ask`. Each refusal counts towards the TPM's lockout, so do not guess"
    )

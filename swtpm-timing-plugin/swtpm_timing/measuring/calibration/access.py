"""Gets a TPM ready for its tests, behind its guard, or says why it cannot be."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from swtpm_timing.errors import Error
from swtpm_timing.measuring.calibration.guards import WRONG_SECRET, Guard12, Guard20
from swtpm_timing.measuring.calibration.swapping import Unswapped
from swtpm_timing.measuring.workloads import Workbench, prepared
from swtpm_timing.measuring.workloads.metering import Prepare
from swtpm_timing.measuring.workloads.tpm12_steps import Workbench12
from swtpm_timing.tpm.connection import Connection, Recorder
from swtpm_timing.tpm.identity import Chip
from swtpm_timing.tpm.tpm2 import Tpm2
from swtpm_timing.tpm.tpm12 import WELL_KNOWN_SECRET, Tpm12
from swtpm_timing.tpm.wire import TpmError, u16, u32

_PROPERTY_PERMANENT, _OWNER_HAS_PASSWORD = 0x200, 1
_CAPABILITY_PROPERTY, _PROPERTY_OWNER = 0x05, 0x111
_CAPABILITY_LOCKOUT, _TAG_LOCKOUT_COUNTS, _ENTITY_KEY = 0x19, 0x37, 1
_SWITCHED_OFF = (0x06, 0x07)  # TPM_DEACTIVATED, TPM_DISABLED
# A TPM numbers its objects from 0x80000000 up, and Linux from 0x80ffffff down.
_ABRMDS_HANDLES = range(0x800000FF, 0x80FF0000)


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
    unswapped = Unswapped(guard)
    recorder = Recorder(unswapped)
    try:
        with Workbench.on(Tpm2(recorder)) as bench:
            if bench.parent in _ABRMDS_HANDLES:
                raise Error(
                    "this TPM is behind tpm2-abrmd, whose swaps would count as the chip's time;"
                    " leave out --tcti, to use /dev/tpmrm0"
                )
            unswapped.detect()
            tidy = partial(guard.remove_leftovers, keep=[bench.parent])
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
        with Workbench12.on(tpm, as_owner=owner is not None) as bench:
            tidy = partial(
                guard.remove_leftovers, keep=[bench.signing.handle, bench.binding.handle]
            )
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

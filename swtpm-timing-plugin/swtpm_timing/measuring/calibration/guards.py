"""Lets only harmless commands through from the tests to a real TPM.

Each guard has a list of its own, so that nothing added to a client reaches a real TPM unseen.
It checks the bytes that would be sent, and keeps track of what they made, to remove just that.
"""

from abc import abstractmethod
from collections.abc import Collection
from contextlib import suppress

from swtpm_timing.errors import Error
from swtpm_timing.tpm import tpm2, tpm12
from swtpm_timing.tpm.connection import (
    HEADER_SIZE,
    Connection,
    DriverError,
    Relay,
    code_of,
    retried,
)
from swtpm_timing.tpm.tpm2 import NO_DA, NULL_HIERARCHY, OWNER, Code
from swtpm_timing.tpm.tpm12 import RESOURCE_KEY, RESOURCE_SESSION, Ordinal
from swtpm_timing.tpm.wire import DEBUG_PCR, Reader, TpmError, u32


class UnsafeCommandError(Error):
    """A command was kept from the TPM."""


class Guard(Relay):
    """After a driver's error it sends nothing until `remove_leftovers` has seen what is loaded."""

    _error: DriverError | None = None
    _unanswered = b""

    def _exchange(self, request: bytes) -> bytes:
        if self._error:
            raise self._error
        code = code_of(request)
        if not self._allows(code, Reader(request[HEADER_SIZE:]), request):
            raise UnsafeCommandError(
                f"command {code:#x} was not sent, since it could change, fill or lock the TPM"
            )
        try:
            response = super()._exchange(request)
            self._note(code, request, response)
        except DriverError as error:
            self._error, self._unanswered = error, request
            raise
        return response

    def remove_leftovers(self, keep: Collection[int] = ()) -> None:
        """Remove all that the tests have made, except the handles to keep."""

        def attempt() -> None:
            if self._error:
                self._take_stock(self._unanswered)
                self._error = None
            self._remove(keep)

        retried(attempt)

    @abstractmethod
    def _allows(self, code: int, body: Reader, request: bytes) -> bool: ...

    @abstractmethod
    def _note(self, code: int, request: bytes, response: bytes) -> None: ...

    @abstractmethod
    def _take_stock(self, unanswered: bytes) -> None:
        """Ask the TPM what it holds of ours, after the response to a command was lost."""

    @abstractmethod
    def _remove(self, keep: Collection[int]) -> None: ...


def _handle(message: bytes, position: int = 0) -> int:
    start = HEADER_SIZE + 4 * position
    return int.from_bytes(message[start : start + 4])


def _codes(names: str) -> frozenset[int]:
    return frozenset(Code[name] for name in names.split())


_NO_HANDLE = _codes(
    "GetCapability GetRandom Hash ReadClock TestParms PCR_Read EC_Ephemeral HashSequenceStart"
    " LoadExternal ContextLoad"
)
_ONE_OWN_HANDLE = _codes(
    "Create CreateLoaded Load Unseal Quote Sign VerifySignature Commit RSA_Encrypt RSA_Decrypt"
    " ECDH_KeyGen ECDH_ZGen ZGen_2Phase EncryptDecrypt EncryptDecrypt2 HMAC HMAC_Start"
    " SequenceUpdate SequenceComplete ReadPublic ContextSave FlushContext NV_ReadPublic"
    " PolicyPCR PolicyCommandCode PolicyAuthValue PolicyGetDigest PolicyRestart"
)
_TWO_OWN_HANDLES = _codes("Certify PolicySecret NV_Write NV_Read NV_Increment")
_CREATES = _codes("Create CreateLoaded CreatePrimary")
_FIRST_OBJECT, _FIRST_SESSION = 0x80000000, 0x02000000
_OBJECT_SLOTS, _SESSION_SLOTS = 0x10E, 0x110  # TPM_PT_HR_TRANSIENT_MIN, TPM_PT_HR_LOADED_MIN
_NV_NO_DA = 0x02000000


class Guard20(Guard):
    """Secrets are tried only on what the tests made, all of it exempt from the lockout.

    One slot for an object and one for a session always stay free. With CONFIG_TCG_TPM2_HMAC, Linux
    needs them between our commands, and disables the TPM until the next boot if it finds none.
    """

    def __init__(self, inner: Connection, *, nv: bool = False) -> None:
        super().__init__(inner)
        self.nv = nv
        self.handles: set[int] = set()
        self.indices: set[int] = set()
        self._others = self._loaded()
        # The least that the chip holds. Its count of free slots may always say 1.
        limits = tpm2.Tpm2(inner).properties(_OBJECT_SLOTS, 3)
        self._slots = {False: limits[_OBJECT_SLOTS], True: limits[_SESSION_SLOTS]}

    def room(self, *, sessions: bool) -> int:
        """Return how many more objects, or sessions, may be loaded."""
        loaded = sum((one < _FIRST_OBJECT) == sessions for one in self.handles | self._others)
        return self._slots[sessions] - loaded - 1

    def _loaded(self) -> set[int]:
        tpm = tpm2.Tpm2(self.inner)
        return {*tpm.handles(_FIRST_OBJECT), *tpm.handles(_FIRST_SESSION)}

    def _take_stock(self, unanswered: bytes) -> None:
        if code_of(unanswered) == Code.NV_DefineSpace:
            self.indices.add(_public_area(Reader(unanswered[HEADER_SIZE:])).number(4))
        self.handles = self._loaded() - self._others
        self.indices = {one for one in self.indices if one in tpm2.Tpm2(self.inner).handles(one, 1)}

    def _allows(self, code: int, body: Reader, request: bytes) -> bool:
        first, second = _handle(request), _handle(request, 1)
        own = self.handles | self.indices
        if code in _CREATES and not _attributes(body, code) & NO_DA:
            return False
        if code in tpm2.MAKES_HANDLE and self.room(sessions=_makes_session(code, request)) < 1:
            return False
        match code:
            case Code.CreatePrimary:
                return first == NULL_HIERARCHY
            case Code.StartAuthSession:
                return first in {*own, NULL_HIERARCHY} and second == NULL_HIERARCHY
            case Code.PCR_Extend | Code.PCR_Event:
                return first == DEBUG_PCR
            case Code.NV_DefineSpace:
                return self.nv and first == OWNER and bool(_attributes(body, code) & _NV_NO_DA)
            case Code.NV_UndefineSpace:
                return first == OWNER and second in self.indices
        if code in _TWO_OWN_HANDLES:
            return first in own and second in own
        return code in _NO_HANDLE or (code in _ONE_OWN_HANDLE and first in own)

    def _note(self, code: int, request: bytes, response: bytes) -> None:
        if code_of(response):
            return
        if code in tpm2.MAKES_HANDLE:
            self.handles.add(_handle(response))
        elif code in (Code.FlushContext, Code.SequenceComplete):
            self.handles.discard(_handle(request))
        elif code == Code.NV_DefineSpace:
            self.indices.add(_public_area(Reader(request[HEADER_SIZE:])).number(4))
        elif code == Code.NV_UndefineSpace:
            self.indices.discard(_handle(request, 1))

    def _remove(self, keep: Collection[int]) -> None:
        tpm = tpm2.Tpm2(self)
        for handle in sorted(self.handles.difference(keep)):
            with suppress(TpmError):
                tpm.flush(handle)
        for index in sorted(self.indices):
            try:
                tpm.call(Code.NV_UndefineSpace, authorized=[OWNER], handles=[index])
            except TpmError as error:
                raise Error(f"{error}; run `tpm2_nvundefine {index:#x}` to tidy up") from None


def _makes_session(code: int, request: bytes) -> bool:
    if code == Code.ContextLoad:
        return _handle(request, 2) < _FIRST_OBJECT  # savedHandle follows the sequence number
    return code == Code.StartAuthSession


def _public_area(body: Reader) -> Reader:
    """Find it in a command that makes an object or an NV index."""
    body.take(4)  # the parent
    body.sized(4)  # sessions
    body.sized(2)  # the new secret
    return Reader(body.sized(2))


def _attributes(body: Reader, code: int) -> int:
    public = _public_area(body)
    public.take(6 if code == Code.NV_DefineSpace else 4)
    return public.number(4)


_HARMLESS_12 = frozenset(
    Ordinal[name]
    for name in (
        *("OIAP", "OSAP", "GET_CAPABILITY", "GET_RANDOM", "PCR_READ"),
        *("SHA1_START", "SHA1_UPDATE", "SHA1_COMPLETE"),
        *("CREATE_WRAP_KEY", "LOAD_KEY_2", "SEAL", "UNSEAL", "UNBIND", "SIGN", "QUOTE"),
        # These return a blob, and change nothing in the TPM.
        *("CHANGE_AUTH", "AUTHORIZE_MIGRATION_KEY", "CREATE_MIGRATION_BLOB"),
    )
)
_SESSION_SIZE = 45
_CAPABILITY_HANDLES = 0x14
WRONG_SECRET = (0x01, 0x1D, 0x803)  # TPM_AUTHFAIL, TPM_AUTH2FAIL, TPM_DEFEND_LOCK_RUNNING


class Guard12(Guard):
    """Every wrong secret counts towards a TPM 1.2's lockout, so after `tries` no secret is sent."""

    def __init__(self, inner: Connection, *, tries: int = 1) -> None:
        super().__init__(inner)
        self.tries = tries
        self.resources: set[tuple[int, int]] = set()
        self._others = self._loaded()

    def _loaded(self) -> set[tuple[int, int]]:
        loaded = set()
        for kind in (RESOURCE_KEY, RESOURCE_SESSION):
            reply = tpm12.Tpm12(self.inner).capability(_CAPABILITY_HANDLES, u32(kind))
            loaded |= {(reply.number(4), kind) for _ in range(reply.number(2))}
        return loaded

    def _take_stock(self, unanswered: bytes) -> None:
        self.resources = self._loaded() - self._others

    def _allows(self, code: int, body: Reader, request: bytes) -> bool:
        if code == Ordinal.EXTEND:
            return body.number(4) == DEBUG_PCR
        if code == Ordinal.FLUSH_SPECIFIC:
            return (body.number(4), body.number(4)) in self.resources
        return code in _HARMLESS_12 and (self.tries > 0 or not _sessions(request))

    def _note(self, code: int, request: bytes, response: bytes) -> None:
        rc = code_of(response)
        if rc in WRONG_SECRET:
            self.tries -= 1
        if code == Ordinal.FLUSH_SPECIFIC:
            self.resources.discard((_handle(request), _handle(request, 1)))
        elif not rc and code in (Ordinal.OIAP, Ordinal.OSAP):
            self.resources.add((_handle(response), RESOURCE_SESSION))
        elif not rc and code == Ordinal.LOAD_KEY_2:
            self.resources.add((_handle(response), RESOURCE_KEY))
        for session in _sessions(request):
            if rc:  # a command that fails early may leave its session open
                self._flush(session, RESOURCE_SESSION)
            self.resources.discard((session, RESOURCE_SESSION))

    def _flush(self, handle: int, resource_type: int) -> None:
        """Bypass this guard's timer, so that `last_ms` stays that of the caller's command."""
        if (handle, resource_type) in self.resources:
            with suppress(TpmError):
                tpm12.Tpm12(self.inner).flush(handle, resource_type)
            self.resources.remove((handle, resource_type))

    def _remove(self, keep: Collection[int]) -> None:
        for handle, resource_type in sorted(self.resources):
            if handle not in keep:
                self._flush(handle, resource_type)


def _sessions(request: bytes) -> list[int]:
    count = int.from_bytes(request[:2]) - tpm12.TAG_NO_SESSIONS
    starts = [len(request) - _SESSION_SIZE * place for place in (1, 2) if place <= count]
    return [int.from_bytes(request[start : start + 4]) for start in starts]

"""What an extension's author works with: the extension, a request, and the TPM."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from swtpm_timing.errors import InputError
from swtpm_timing.extension.blocks import Blocks, Reason, Refusal
from swtpm_timing.pricing import COMMANDS
from swtpm_timing.tpm import tpm2, tpm12
from swtpm_timing.tpm.connection import HEADER_SIZE, code_of
from swtpm_timing.tpm.wire import Reader, frame

State = dict[str, bytes]

REQUEST_TAGS = {"1.2": tpm12.TAG_NO_SESSIONS, "2.0": tpm2.TAG_NO_SESSIONS}
RESPONSE_TAGS = {"1.2": tpm12.TAG_REPLY, "2.0": tpm2.TAG_NO_SESSIONS}


class Request(Reader):
    """A command's parameters. Reading past their end, or leaving some unread, refuses with SIZE."""

    def take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise Refusal(Reason.SIZE)
        return super().take(size)

    def end(self) -> None:
        """Refuse now if bytes are left, before any work is done or charged."""
        if self.rest:
            raise Refusal(Reason.SIZE)


class Tpm(Blocks):
    """The TPM during one command: the building blocks, state, and the stock TPM underneath.

    `persistent` lasts as long as the TPM, and changing it costs one NV write. `volatile` is free,
    and lasts until the next TPM_Startup. Both are saved and migrated with the TPM.
    """

    def __init__(self, tpm_version: str, transmit: Callable[[bytes], bytes]) -> None:
        super().__init__(tpm_version)
        self.persistent: State = {}
        self.volatile: State = {}
        self._transmit = transmit

    def transmit(self, command: bytes) -> bytes:
        """Run a whole command on the stock TPM, and return its whole response."""
        return self._transmit(command)

    def call(self, code: int, parameters: bytes = b"") -> Reader:
        """Run a command that needs no session on the stock TPM. Its error becomes ours."""
        response = self.transmit(frame(REQUEST_TAGS[self.tpm_version], code, parameters))
        if code_of(response):
            raise Refusal(code_of(response))
        return Reader(response[HEADER_SIZE:])


Handler = Callable[[Tpm, Request], bytes]
RawHandler = Callable[[Tpm, bytes], bytes]


@dataclass(frozen=True)
class Claim:
    """A command code's name in traces, if it has no stock one, and what answers it."""

    name: str | None
    answer: RawHandler


class Extension:
    """A what-if TPM. Its file gives one the name `extension`.

    State stored under an older `state_version` goes through `upgrade(old_version, state)`.
    Without that, or under a newer version, commands fail and the state stays as it is.
    """

    def __init__(
        self,
        tpm_version: str,
        state_version: int = 1,
        upgrade: Callable[[int, State], State] | None = None,
    ) -> None:
        if tpm_version not in REQUEST_TAGS:
            raise InputError(f'the TPM version must be "1.2" or "2.0", not {tpm_version!r}')
        self.tpm_version = tpm_version
        self.state_version = state_version
        self.upgrade = upgrade
        self.claims: dict[int, Claim] = {}

    def command(self, code: int, name: str) -> Callable[[Handler], Handler]:
        """Add a command without sessions. Its function returns the response's parameters."""
        prefix = "TPM2_" if self.tpm_version == "2.0" else "TPM_"
        if not re.fullmatch(prefix + "[A-Za-z0-9_]{1,48}", name) or name in COMMANDS:
            raise InputError(f"{name!r} must be a new name, of {prefix} and letters, digits or _")

        def add(handler: Handler) -> Handler:
            self._claim(code, Claim(name, lambda tpm, command: _framed(handler, tpm, command)))
            return handler

        return add

    def intercept(self, code: int) -> Callable[[RawHandler], RawHandler]:
        """Replace a stock command. The function gets, and returns, a whole message."""

        def add(handler: RawHandler) -> RawHandler:
            self._claim(code, Claim(None, handler))
            return handler

        return add

    def _claim(self, code: int, claim: Claim) -> None:
        if not 0 <= code < 1 << 32:
            raise InputError(f"the command code {code:#x} does not fit into 32 bits")
        if code in self.claims:
            raise InputError(f"the command code {code:#x} is claimed twice")
        self.claims[code] = claim


def _framed(handler: Handler, tpm: Tpm, command: bytes) -> bytes:
    request = Request(command)
    if request.number(2) != REQUEST_TAGS[tpm.tpm_version]:
        raise Refusal(Reason.TAG)
    if request.number(4) != len(command):
        raise Refusal(Reason.SIZE)
    request.take(4)
    parameters = handler(tpm, request)
    request.end()
    return frame(RESPONSE_TAGS[tpm.tpm_version], 0, parameters)

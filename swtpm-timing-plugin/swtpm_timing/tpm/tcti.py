"""Any way to a TPM that tpm2-tss knows (TCG TSS 2.0 TPM Command Transmission Interface)."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

from swtpm_timing.errors import Error, InputError
from swtpm_timing.tpm.connection import MAX_RESPONSE_SIZE, Connection

LOADER = "libtss2-tctildr.so.0"

_BLOCK = -1


class _Context(ctypes.Structure):
    """The start of TSS2_TCTI_CONTEXT_COMMON_V1."""

    _fields_ = (
        ("magic", c_uint64),
        ("version", c_uint32),
        ("transmit", ctypes.CFUNCTYPE(c_uint32, c_void_p, c_size_t, c_char_p)),
        ("receive", ctypes.CFUNCTYPE(c_uint32, c_void_p, POINTER(c_size_t), c_char_p, c_int32)),
    )


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Block Ctrl-C: a TCTI whose wait is interrupted loses the response, and a handle in it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class TctiConnection(Connection):
    """`configuration` reads as it does for tpm2-tools: "swtpm:port=2321", "device"."""

    def __init__(self, configuration: str) -> None:
        if not configuration.strip():
            raise InputError("the TCTI is empty; give one such as device:/dev/tpmrm0")
        self.configuration = configuration
        os.environ.setdefault("TSS2_LOG", "all+none")
        try:
            self._loader = ctypes.CDLL(LOADER)
        except OSError:
            raise Error(f"a TCTI needs {LOADER}; install tpm2-tss, or use --device") from None
        self._context = POINTER(_Context)()
        name = os.fsencode(configuration)
        self._check(self._loader.Tss2_TctiLdr_Initialize(name, ctypes.byref(self._context)))
        self._buffer = ctypes.create_string_buffer(MAX_RESPONSE_SIZE)

    def transmit(self, request: bytes) -> bytes:
        with _undisturbed():
            return super().transmit(request)

    def _exchange(self, request: bytes) -> bytes:
        tcti, size = self._context.contents, c_size_t(MAX_RESPONSE_SIZE)
        self._check(tcti.transmit(self._context, len(request), request))
        self._check(tcti.receive(self._context, size, self._buffer, _BLOCK))
        return self._buffer.raw[: size.value]

    def _check(self, rc: int) -> None:
        if rc:
            raise Error(
                f"TCTI {self.configuration} does not reach a TPM (tpm2-tss error {rc:#x});"
                " set TSS2_LOG=all+error to see why"
            )

    def close(self) -> None:
        self._loader.Tss2_TctiLdr_Finalize(ctypes.byref(self._context))

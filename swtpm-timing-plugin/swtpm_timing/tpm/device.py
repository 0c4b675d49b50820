"""Connections to a real TPM: its device file, swtpm's socket in its place, or a TCTI."""

import ctypes
import errno
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from swtpm_timing.errors import Error, InputError
from swtpm_timing.tpm.connection import (
    MAX_RESPONSE_SIZE,
    Connection,
    DriverError,
    SocketConnection,
    TimedOutError,
    read_response,
)

# The resource manager comes first: through it, other programs keep all the TPM's key slots.
DEFAULT_DEVICES = (Path("/dev/tpmrm0"), Path("/dev/tpm0"))

_FIXES = {
    errno.EACCES: "run this as root, or as a member of the group tss",
    errno.EBUSY: (
        "another program holds it. For a TPM 1.2 that is tcsd: run `systemctl stop trousers tcsd`,"
        " and start it again afterwards. For a TPM 2.0, stop tpm2-abrmd or use /dev/tpmrm0"
    ),
}


LOADER = "libtss2-tctildr.so.0"

_BLOCK = -1


class DeviceConnection(Connection):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = os.fdopen(os.open(path, os.O_RDWR | os.O_NOCTTY), "r+b", buffering=0)

    def _exchange(self, request: bytes) -> bytes:
        try:
            self.file.write(request)
            return read_response(self.file.read, f"{self.path} did not answer as a TPM does")
        except OSError as error:
            if error.errno in (errno.ETIME, errno.ETIMEDOUT):
                raise TimedOutError(f"the kernel gave up waiting for {self.path}") from None
            raise DriverError(f"{self.path}: {error.strerror}") from None

    def close(self) -> None:
        self.file.close()


def open_device(path: Path | None = None) -> Connection:
    """Open this device or socket, or else the machine's own TPM."""
    path = path or next((device for device in DEFAULT_DEVICES if device.exists()), None)
    if not path:
        raise Error(
            f"this machine shows no TPM at {' or '.join(map(str, DEFAULT_DEVICES))};"
            " switch it on in the firmware's settings, or name one with --device or --tcti"
        )
    try:
        mode = path.stat().st_mode
        if stat.S_ISSOCK(mode):
            return SocketConnection(path)
        if stat.S_ISCHR(mode):
            return DeviceConnection(path)
    except FileNotFoundError:
        raise InputError(f"{path}: no such device") from None
    except OSError as error:
        fix = _FIXES.get(error.errno or 0)
        raise Error(f"{path}: {error.strerror}{f'; {fix}' if fix else ''}") from None
    raise InputError(f"{path}: neither a TPM's character device nor swtpm's socket")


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
        self._buffer = ctypes.create_string_buffer(MAX_RESPONSE_SIZE)
        self._open()

    def _open(self) -> None:
        name = os.fsencode(self.configuration)
        if rc := self._loader.Tss2_TctiLdr_Initialize(name, ctypes.byref(self._context)):
            raise Error(
                f"TCTI {self.configuration} does not reach a TPM (tpm2-tss error {rc:#x});"
                " set TSS2_LOG=all+error to see why"
            )

    def transmit(self, request: bytes) -> bytes:
        with _undisturbed():
            return super().transmit(request)

    def _exchange(self, request: bytes) -> bytes:
        tcti, size = self._context.contents, c_size_t(MAX_RESPONSE_SIZE)
        rc = tcti.transmit(self._context, len(request), request)
        if rc := rc or tcti.receive(self._context, size, self._buffer, _BLOCK):
            # A TCTI that has lost a response sends nothing more until it is opened again.
            self.close()
            self._open()
            raise DriverError(f"TCTI {self.configuration} failed with tpm2-tss error {rc:#x}")
        return self._buffer.raw[: size.value]

    def close(self) -> None:
        self._loader.Tss2_TctiLdr_Finalize(ctypes.byref(self._context))

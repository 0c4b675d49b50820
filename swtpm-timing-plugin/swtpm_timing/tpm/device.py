"""A TPM's device file, or swtpm's socket in its place."""

import errno
import os
import stat
from pathlib import Path

from swtpm_timing.errors import Error, InputError
from swtpm_timing.tpm.connection import Connection, SocketConnection, TimedOutError, read_response

# The resource manager comes first: through it, other programs keep all the TPM's key slots.
DEFAULT_DEVICES = (Path("/dev/tpmrm0"), Path("/dev/tpm0"))

_FIXES = {
    errno.EACCES: "run this as root, or as a member of the group tss",
    errno.EBUSY: (
        "another program holds it. For a TPM 1.2 that is tcsd: run `systemctl stop trousers tcsd`,"
        " and start it again afterwards. For a TPM 2.0, stop tpm2-abrmd or use /dev/tpmrm0"
    ),
}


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
            raise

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

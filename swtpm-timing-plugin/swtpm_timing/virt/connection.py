"""Reaching libvirt, with its failures as this package's errors."""

import contextlib
from collections.abc import Iterator

import libvirt

from swtpm_timing.errors import Error


@contextlib.contextmanager
def connect(uri: str | None) -> Iterator[libvirt.virConnect]:
    """Open `uri`, or for None what virsh would open, and report libvirt's failures as `Error`."""
    # libvirt otherwise prints each error as well as raising it.
    libvirt.registerErrorHandler(lambda _context, _error: None, None)
    try:
        with contextlib.closing(libvirt.open(uri)) as connection:
            yield connection
    except libvirt.libvirtError as error:
        raise Error(f"libvirt: {error}") from error

"""Reads the firmware's log of what it measured (TCG PC Client Platform Firmware Profile).

A guest wrote it, so whatever is wrong with it raises ValueError.
"""

from collections.abc import Iterator
from typing import NamedTuple

from swtpm_timing.tpm.wire import Fields

PATH = "/sys/kernel/security/tpm0/binary_bios_measurements"
MAX_BYTES = 1 << 20
SHA1_BYTES = 20

EV_IPL = 0xD
EV_EFI_BOOT_SERVICES_APPLICATION = 0x80000003
_EV_NO_ACTION = 3  # logged, but not extended
_ALG_SHA256 = 0x000B


class Event(NamedTuple):
    """On a TPM 2.0, `digest` is of the SHA-256 bank, and empty if that is not active."""

    pcr: int
    kind: int
    digest: bytes


class Log(Fields):
    """This log and IMA's are little-endian, unlike the TPM's own structures."""

    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES} bytes")
        super().__init__(data)

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size), "little")

    def field(self) -> bytes:
        return self.take(self.number())


def extends(tpm_version: str, log: bytes, *, needs_digests: bool = True) -> list[Event]:
    """Return the events that were extended into a PCR, in order."""
    events = list((_sha1_events if tpm_version == "1.2" else _agile_events)(Log(log)))
    if needs_digests and not all(event.digest for event in events):
        raise ValueError("an event has no SHA-256 digest")
    return [event for event in events if event.kind != _EV_NO_ACTION]


def _sha1_events(log: Log) -> Iterator[Event]:
    while log.rest:
        yield Event(log.number(), log.number(), log.take(SHA1_BYTES))
        log.field()


def _agile_events(log: Log) -> Iterator[Event]:
    """Read TPM 2.0's format, whose first event lists the banks."""
    log.take(8 + SHA1_BYTES)
    header = Log(log.field())
    header.expect(b"Spec ID Event03\0", "it does not start with a list of banks")
    header.take(8)
    sizes = {header.number(2): header.number(2) for _ in range(header.number())}
    while log.rest:
        pcr, kind, digests = log.number(), log.number(), {}
        for _ in range(log.number()):
            if (algorithm := log.number(2)) not in sizes:
                raise ValueError("an event uses a bank that is not listed")
            digests[algorithm] = log.take(sizes[algorithm])
        log.field()
        yield Event(pcr, kind, digests.get(_ALG_SHA256, b""))

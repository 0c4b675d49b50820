"""What a PC's firmware does to its TPM before Linux starts.

It measures into PCRs 0 to 7, logs that as the TCG PC Client Platform Firmware Profile says, and
locks the platform hierarchy. People seal secrets to these PCRs, so the events must never change.
"""

import hashlib
import os
import struct
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from swtpm_timing._support import formats, outfile
from swtpm_timing.errors import InputError
from swtpm_timing.options import PCR_BANKS
from swtpm_timing.tpm import tpm12, wire
from swtpm_timing.tpm.connection import Connection
from swtpm_timing.tpm.tpm2 import Code, Tpm2, sized
from swtpm_timing.tpm.wire import u16, u32

_VERSION_FILE, _FORMAT = "machine.json", 2

_EV_POST_CODE, _EV_NO_ACTION, _EV_SEPARATOR, _EV_S_CRTM_VERSION = 1, 3, 4, 8
_EV_PLATFORM_CONFIG_FLAGS = 0xA
_EV_EFI_VARIABLE_DRIVER_CONFIG, _EV_EFI_BOOT_SERVICES_APPLICATION = 0x80000001, 0x80000003
_EV_EFI_ACTION = 0x80000007
_GLOBAL_VARIABLE = uuid.UUID("8be4df61-93ca-11d2-aa0d-00e098032b8c")
_IMAGE_SECURITY_DATABASE = uuid.UUID("d719b2cb-3d3a-4596-a3bc-dad00e67656f")

_HIERARCHY_CHANGE_AUTH, _CAPABILITY_PCRS, _PLATFORM = 0x129, 5, 0x4000000C
_TPM_EXTEND, _TSC_PHYSICAL_PRESENCE = 0x14, 0x4000000A
_CAPABILITY_PROPERTY, _HAS_OWNER = 0x05, 0x111
_PRESENCE_BY_COMMAND, _ABSENT_AND_LOCKED = 0x20, 0x14


class _Event(NamedTuple):
    """`data` goes into the log. It is also what is measured, unless there is an `image`."""

    pcr: int
    kind: int
    data: bytes
    image: bytes = b""

    def digest(self, bank: str) -> bytes:
        return hashlib.new(bank, self.image or self.data).digest()


class _StateFolder(msgspec.Struct):
    format: int
    boots: bool


def boot(connection: Connection, tpm_version: str) -> bytes:
    """Boot with a TPM that has just had its Startup, and return the event log."""
    return _boot_1_2(connection) if tpm_version == "1.2" else _boot_2_0(Tpm2(connection))


def open_state(folder: Path, blank: bool) -> bool:
    """Return whether firmware boots with the TPM that is kept in `folder`. A new one notes that.

    A TPM that was made without firmware stays so, since its secrets are sealed to blank PCRs.
    """
    file = folder / _VERSION_FILE
    if file.exists():
        try:
            noted = formats.decode_json(file.read_bytes(), _StateFolder, _FORMAT)
        except (InputError, ValueError) as error:
            raise InputError(f"{file}: {error}") from None
        return noted.boots and not blank
    if any(folder.glob("tpm*.permall")):
        return False
    with outfile.replacing(file) as text:
        print(msgspec.json.encode(_StateFolder(_FORMAT, not blank)).decode(), file=text)
    return not blank


def _events() -> list[_Event]:
    """A UEFI boot with Secure Boot off, in the order in which EDK II measures one."""
    loader = b"swtpm-timing boot loader"
    path = "\\EFI\\BOOT\\BOOTX64.EFI\0".encode("utf-16-le")
    device_path = struct.pack("<BBH", 4, 4, 4 + len(path)) + path + b"\x7f\xff\4\0"
    loaded = struct.pack("<4Q", 0x100000, len(loader), 0, len(device_path)) + device_path
    return [
        _Event(0, _EV_S_CRTM_VERSION, "swtpm-timing 1\0".encode("utf-16-le")),
        _Event(0, _EV_POST_CODE, b"POST CODE", b"swtpm-timing firmware"),
        _variable(_GLOBAL_VARIABLE, "SecureBoot", b"\0"),
        *(_variable(_GLOBAL_VARIABLE, name) for name in ("PK", "KEK")),
        *(_variable(_IMAGE_SECURITY_DATABASE, name) for name in ("db", "dbx")),
        _Event(7, _EV_SEPARATOR, bytes(4)),
        _Event(1, _EV_PLATFORM_CONFIG_FLAGS, b"swtpm-timing settings"),
        _Event(4, _EV_EFI_ACTION, b"Calling EFI Application from Boot Option"),
        *(_Event(pcr, _EV_SEPARATOR, bytes(4)) for pcr in range(7)),
        _Event(4, _EV_EFI_BOOT_SERVICES_APPLICATION, loaded, loader),
        _Event(5, _EV_EFI_ACTION, b"Exit Boot Services Invocation"),
        _Event(5, _EV_EFI_ACTION, b"Exit Boot Services Returned with Success"),
    ]


def _variable(vendor: uuid.UUID, name: str, value: bytes = b"") -> _Event:
    data = vendor.bytes_le + struct.pack("<QQ", len(name), len(value)) + name.encode("utf-16-le")
    return _Event(7, _EV_EFI_VARIABLE_DRIVER_CONFIG, data + value)


def _boot_2_0(tpm: Tpm2) -> bytes:
    banks = _active_banks(tpm)
    log = [_specification(banks)]
    for event in _events():
        digests = [(PCR_BANKS[bank], event.digest(bank)) for bank in banks]
        values = b"".join(u16(algorithm) + digest for algorithm, digest in digests)
        tpm.call(Code.PCR_Extend, u32(len(banks)) + values, authorized=[event.pcr])
        logged = b"".join(struct.pack("<H", algorithm) + digest for algorithm, digest in digests)
        log.append(_entry(event, struct.pack("<I", len(banks)) + logged))
    tpm.call(_HIERARCHY_CHANGE_AUTH, sized(os.urandom(20)), authorized=[_PLATFORM])
    return b"".join(log)


def _boot_1_2(connection: Connection) -> bytes:
    """The TPM gets an owner, and both it and the SRK have the well-known secret."""
    if not tpm12.Tpm12(connection).capability(_CAPABILITY_PROPERTY, u32(_HAS_OWNER)).number(1):
        tpm12.Tpm12.owned(connection)
    log = []
    for event in _events():
        digest = event.digest("sha1")
        wire.call(connection, tpm12.TAG_NO_SESSIONS, _TPM_EXTEND, u32(event.pcr) + digest)
        log.append(_entry(event, digest))
    for setting in (_PRESENCE_BY_COMMAND, _ABSENT_AND_LOCKED):
        with suppress(wire.TpmError):  # a TPM may be set for life to take no such command
            wire.call(connection, tpm12.TAG_NO_SESSIONS, _TSC_PHYSICAL_PRESENCE, u16(setting))
    return b"".join(log)


def _active_banks(tpm: Tpm2) -> list[str]:
    reply = tpm.call(Code.GetCapability, u32(_CAPABILITY_PCRS) + u32(0) + u32(1))
    reply.take(5)  # moreData, capability
    selections = {reply.number(2): reply.sized(1) for _ in range(reply.number(4))}
    return [bank for bank, algorithm in PCR_BANKS.items() if any(selections.get(algorithm, b""))]


def _specification(banks: list[str]) -> bytes:
    """The first event lists the banks, and has the form of a TPM 1.2's events."""
    sizes = (struct.pack("<HH", PCR_BANKS[bank], hashlib.new(bank).digest_size) for bank in banks)
    data = struct.pack("<16sI4BI", b"Spec ID Event03", 0, 0, 2, 0, 2, len(banks)) + b"".join(sizes)
    return _entry(_Event(0, _EV_NO_ACTION, data + b"\0"), bytes(20))


def _entry(event: _Event, digests: bytes) -> bytes:
    head = struct.pack("<II", event.pcr, event.kind)
    return head + digests + struct.pack("<I", len(event.data)) + event.data

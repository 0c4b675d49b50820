"""Reads the firmware's event log and IMA's log, and replays them against quoted PCRs.

A TPM vouches for digests and their order, and for nothing else. So the firmware's own words about
an event, its type and description, are dropped here: a guest can change them at will.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from swtpm_timing import attestation
from swtpm_timing.attestation.evidence import Fields, parsing
from swtpm_timing.errors import Refused

IMA_PCR = 10
MAX_BYTES = 1 << 20

_EV_NO_ACTION = 3  # logged, but not extended
_ALG_SHA256 = 0x000B
_SHA1_BYTES = 20


@dataclass(frozen=True)
class File:
    """What IMA measured. Without a `sha256` it is a violation: the file was being written."""

    path: str
    sha256: bytes | None


class _Log(Fields):
    """Both logs are little-endian, unlike the TPM's own structures."""

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size), "little")

    def field(self) -> bytes:
        return self.take(self.number())


def replay_events(version: str, log: bytes, quoted: Mapping[int, bytes]) -> dict[int, list[bytes]]:
    """Return the digests that each quoted PCR was extended with, in order."""
    digests = defaultdict(list)
    with parsing("event log"):
        for pcr, kind, digest in (_sha1_events if version == "1.2" else _agile_events)(_open(log)):
            if kind != _EV_NO_ACTION:
                digests[pcr].append(digest)
    for pcr, value in sorted(quoted.items()):
        if attestation.pcr_value(version, digests[pcr]) != value:
            raise Refused(f"the event log does not replay to the quoted PCR {pcr}")
    return {pcr: digests[pcr] for pcr in quoted}


def replay_ima(version: str, log: bytes, quoted: bytes) -> list[File]:
    """Return the files that a quote covers. The log is read after it, and may have grown since."""
    value, files = attestation.pcr_value(version, []), []
    with parsing("IMA log"):
        entries = _open(log)
        while entries.rest:
            entries.expect(IMA_PCR.to_bytes(4, "little"), f"it uses another PCR than {IMA_PCR}")
            violation = not any(entries.take(_SHA1_BYTES))
            entries.field()  # the template's name: ima-ng and ima-sig start with the same fields
            data = entries.field()
            files.append(_file(_Log(data), violation))
            digest = b"\xff" * len(value) if violation else attestation.digest(version, data)
            value = attestation.digest(version, value + digest)
            if value == quoted:
                return files[1:]  # the first, boot_aggregate, only repeats the firmware's PCRs
    raise Refused(f"the IMA log does not replay to the quoted PCR {IMA_PCR}")


def _open(log: bytes) -> _Log:
    if len(log) > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES} bytes")
    return _Log(log)


def _sha1_events(log: _Log) -> Iterator[tuple[int, int, bytes]]:
    while log.rest:
        yield log.number(), log.number(), log.take(_SHA1_BYTES)
        log.field()


def _agile_events(log: _Log) -> Iterator[tuple[int, int, bytes]]:
    """Read TPM 2.0's format, whose first event lists the banks. Take the SHA-256 one."""
    log.take(8 + _SHA1_BYTES)
    header = _Log(log.field())
    header.expect(b"Spec ID Event03\0", "it does not start with a list of banks")
    header.take(8)
    sizes = {header.number(2): header.number(2) for _ in range(header.number())}
    while log.rest:
        pcr, kind, digests = log.number(), log.number(), {}
        for _ in range(log.number()):
            if (algorithm := log.number(2)) not in sizes:
                raise ValueError("an event uses a bank that is not listed")
            digests[algorithm] = log.take(sizes[algorithm])
        if _ALG_SHA256 not in digests:
            raise ValueError("an event has no SHA-256 digest")
        log.field()
        yield pcr, kind, digests[_ALG_SHA256]


def _file(template: _Log, violation: bool) -> File:
    digest, name = template.field(), template.field().removesuffix(b"\0")
    path = name.decode(errors="surrogateescape")
    return File(path, None if violation else digest.removeprefix(b"sha256:\0"))
